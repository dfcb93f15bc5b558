// The kernels that find whether each mask block is empty, partial or full. Every warp works alone.
//
// Entries past the end of an axis repeat others of their mask block, so they do not alter its kind.
#pragma once

#include "mask/block_mask.cuh"

constexpr int kWarps = 4;

DEVICE u64 warp_number() { return u64{blockIdx.x} * kWarps + threadIdx.x / 32; }

// Returns number % base, and leaves number / base.
DEVICE int take_digit(u64& number, u32 base) {
  const int digit = number % base;
  number /= base;
  return digit;
}

DEVICE MaskBlockKind kind_of(bool keeps_any, bool keeps_all) {
  return __all_sync(kWholeWarp, keeps_all)   ? kFull
         : __any_sync(kWholeWarp, keeps_any) ? kPartial
                                             : kEmpty;
}

struct PackArguments {
  Grid<const u8> mask;
  Grid<i8> kinds;
  Grid<MaskBlockBits> query_bits, key_bits;
};

// The padding spreads the rows over the banks.
using MaskBlockBytes = u8[kMaskBlock][kMaskBlock + 16];

// A lane loads 16 bytes of every eighth row.
DEVICE void load_mask_block(uint4 (&parts)[8], const Grid<const u8>& mask, Position corner) {
  const int column = corner.key + lane_index() % 4 * 16;
  const auto row = [&](int i) {
    return mask.at(corner.batch, corner.head, corner.query + 8 * i + lane_index() / 4, 0);
  };
  if (mask.columns % 16 == 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      parts[i] = __ldg(reinterpret_cast<const uint4*>(row(i) + min(column, mask.columns - 16)));
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    u32 words[4] = {};
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      words[j / 4] |= u32{__ldg(row(i) + min(column + j, mask.columns - 1))} << j % 4 * 8;
    }
    parts[i] = {words[0], words[1], words[2], words[3]};
  }
}

// Classifies a mask array and packs it into bits, once with queries and once with keys as rows. A
// warp takes one mask block.
extern "C" __global__ void __launch_bounds__(32 * kWarps) flash_pack(const PackArguments a) {
  __shared__ __align__(16) MaskBlockBytes all_bytes[kWarps];
  u64 number = warp_number();
  const int column = take_digit(number, a.kinds.columns), row = take_digit(number, a.kinds.rows);
  const int head = take_digit(number, a.kinds.heads), batch = number;
  if (batch >= a.kinds.batch) return;

  uint4 parts[8];
  load_mask_block(parts, a.mask, {batch, head, row * kMaskBlock, column * kMaskBlock});
  u32 any = 0, all = ~0u;
#pragma unroll
  for (const uint4& x : parts) any |= x.x | x.y | x.z | x.w, all &= x.x & x.y & x.z & x.w;
  const MaskBlockKind kind = kind_of(any != 0, all == 0x01010101);
  if (lane_index() == 0) *a.kinds.at(batch, head, row, column) = kind;

  MaskBlockBits& of_queries = *a.query_bits.at(batch, head, row, column);
  MaskBlockBits& of_keys = *a.key_bits.at(batch, head, column, row);
  if (kind != kPartial) {
    const u32 word = kind == kFull ? ~0u : 0;
    reinterpret_cast<uint4*>(&of_queries)[lane_index()] = {word, word, word, word};
    reinterpret_cast<uint4*>(&of_keys)[lane_index()] = {word, word, word, word};
    return;
  }
  MaskBlockBytes& bytes = all_bytes[threadIdx.x / 32];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    reinterpret_cast<uint4*>(bytes[8 * i + lane_index() / 4])[lane_index() % 4] = parts[i];
  }
  __syncwarp();
#pragma unroll 1
  for (int warp = 0; warp < kMaskBlockWarps; ++warp) {
    of_queries.words[warp][lane_index()] = word_of(
        [&](int stationary, int streamed) { return bytes[16 * warp + stationary][streamed]; });
    of_keys.words[warp][lane_index()] = word_of(
        [&](int stationary, int streamed) { return bytes[streamed][16 * warp + stationary]; });
  }
}

struct ClassifyArguments {
  Grid<i8> kinds;
  Term terms[kMaskTerms];
  int queries, keys;
  // How many warps share a column of mask blocks.
  int splits;
};

// Classifies a mask_mod. A warp keeps to one column of mask blocks, so the keys' terms stay in its
// registers.
extern "C" __global__ void __launch_bounds__(32 * kWarps)
    flash_classify(const __grid_constant__ ClassifyArguments a) {
  u64 number = warp_number();
  const int column = take_digit(number, a.kinds.columns), split = take_digit(number, a.splits);
  const int head = take_digit(number, a.kinds.heads), batch = number;
  if (batch >= a.kinds.batch) return;
  const auto place = [&](int query, int key) {
    return Position{batch, head, min(query, a.queries - 1),
                    min(column * kMaskBlock + key, a.keys - 1)};
  };
  int row = split;
  do {
    const int top = row * kMaskBlock, lane = lane_index();
    const bool rows_agree = same_query(a.terms, place(top + lane, 0), top) &
                            same_query(a.terms, place(top + 32 + lane, 0), top);
    bool keeps_any = false, keeps_all = true;
    if (__all_sync(kWholeWarp, rows_agree)) {
      // All 64 queries have the same terms, as in a mask made of blocks, so one row finds the kind.
      const bool left = mask_mod(a.terms, place(top, lane));
      const bool right = mask_mod(a.terms, place(top, 32 + lane));
      keeps_any = left | right, keeps_all = left & right;
    } else {
#pragma unroll 1
      for (int warp = 0; warp < kMaskBlockWarps; ++warp) {
        const u32 word = word_of([&](int query, int key) {
          return mask_mod(a.terms, place(top + 16 * warp + query, key));
        });
        keeps_any |= word != 0, keeps_all &= word == ~0u;
      }
    }
    const MaskBlockKind kind = kind_of(keeps_any, keeps_all);
    if (lane == 0) *a.kinds.at(batch, head, row, column) = kind;
  } while ((row += a.splits) < a.kinds.rows);
}
