// Splits float32 tokens into float16 parts for the tensor cores. The generated prefix defines kSize
// and kParts.
//
// Eight lanes take one head of one token, which gets a power of two as its scale. Under that scale
// a number is the sum of one or two float16s, which hold 11 or 22 of its bits. In a row, all first
// parts lie before all second parts.
#pragma once

#include "common/token_view.cuh"
#include "ptx/floats.cuh"

constexpr int kSplitThreads = 256, kRowLanes = 8;

struct SplitArguments {
  TokenView<const float> source;
  TokenView<float16> parts;  // A row is [kParts, kSize].
  unsigned short* scales;    // [B, heads, even_length] as bfloat16, and a tail.
  int batch, even_length, tail;
};

// Splitting the sum of the parts again gives the same parts, as the output of a one-hot row needs.
DEVICE uint2 split_pair(float first, float second) {
  const uint2 parts = in_two_parts(first, second);
  if (kParts == 1) return parts;
  const float2 high = unpack(parts.x, float16{}), low = unpack(parts.y, float16{});
  return in_two_parts(high.x + low.x, high.y + low.y);
}

extern "C" __global__ void __launch_bounds__(kSplitThreads) flash_split(const SplitArguments a) {
  constexpr int kLoads = kSize / (4 * kRowLanes);
  const u32 row = blockIdx.x * (kSplitThreads / kRowLanes) + threadIdx.x / kRowLanes;
  const u32 heads = a.source.heads, lane = threadIdx.x % kRowLanes, head = row % heads;
  const u32 token = row / heads % a.even_length, batch_index = row / heads / a.even_length;
  const bool exists = batch_index < a.batch && token < a.source.tokens;
  const Corner at = {int(batch_index), int(token), int(head)};
  const auto* const from = reinterpret_cast<const float4*>(a.source.row(at));

  float4 x[kLoads] = {};
  float amax = 0;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int four = i * kRowLanes + lane;
    if (exists && 4 * four < a.source.size) x[i] = __ldg(from + four);
    amax = fmaxf(amax,
                 fmaxf(fmaxf(fabsf(x[i].x), fabsf(x[i].y)), fmaxf(fabsf(x[i].z), fabsf(x[i].w))));
  }
#pragma unroll
  for (int bit = 1; bit < kRowLanes; bit *= 2) {
    amax = fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, bit));
  }
  const Scale scale(amax);
  if (lane == 0 && row < u32(a.batch) * a.even_length * heads + a.tail) {
    const u32 own =
        batch_index < a.batch ? (batch_index * heads + head) * a.even_length + token : row;
    a.scales[own] = __float_as_uint(scale.unit) >> 16;
  }
  if (!exists) return;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const uint2 left = split_pair(x[i].x * scale.inverse, x[i].y * scale.inverse);
    const uint2 right = split_pair(x[i].z * scale.inverse, x[i].w * scale.inverse);
    uint2* const to = reinterpret_cast<uint2*>(a.parts.row(at)) + i * kRowLanes + lane;
    to[0] = {left.x, right.x};
    if (kParts == 2) to[kSize / 4] = {left.y, right.y};
  }
}
