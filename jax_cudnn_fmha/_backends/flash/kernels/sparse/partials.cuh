// The workspace between the sparse forward kernel and the merge: a row's attention over one block.
//
// Memory bounds both kernels, so an entry takes few bytes. It takes the output's two, unless a
// derivative needs the output's remainder, which those would have lost. Then it is the upper three
// bytes of its float32. Each lane of a quad stores its own entries, in pieces of 16 bytes.
#pragma once
#include "epilogue/remainder.cuh"
#include "sparse/runs.cuh"

constexpr int kPartialBytes = 2 + kKeepsRemainder;
// A thread has four entries of a row in each 16 columns, which take kPartialBytes words.
constexpr int kPartialPieces = ceil_div(kValueSize / 16 * kPartialBytes, 4);

// So many rows of one query are interleaved, so that a warp stores whole cache lines at a time.
constexpr int kPartialsTogether = kPackedHeads % 8 == 0 ? 8 : kPackedHeads & -kPackedHeads;

struct PartialWords {
  u32 words[4 * kPartialPieces];

  // Of the entries in one half of an accumulator, times `factor`.
  DEVICE static PartialWords of(const float (&x)[kValueSize / 2], int half, float factor) {
    // The lowest byte is cut off. Growing by half of that place on average makes this a rounding.
    if (kKeepsRemainder) factor *= 1 + 0x1.8p-17f;
    PartialWords row = {};
#pragma unroll
    for (int k = 0; k < kValueSize / 16; ++k) {
      const float* const own = x + 8 * k + 2 * half;
      const float y[] = {own[0] * factor, own[1] * factor, own[4] * factor, own[5] * factor};
      u32* const to = row.words + kPartialBytes * k;
#pragma unroll
      for (int i = 0; i < kPartialBytes; ++i) {
        to[i] = kKeepsRemainder
                    ? __byte_perm(__float_as_uint(y[i]), __float_as_uint(y[3]), 0x3215 + i)
                    : pack(y[2 * i % 4], y[2 * i % 4 + 1]);
      }
    }
    return row;
  }

  // Adds the entries, times `weight`, to one half of an accumulator.
  DEVICE void add_to(float (&x)[kValueSize / 2], int half, float weight) const {
#pragma unroll
    for (int k = 0; k < kValueSize / 16; ++k) {
      const u32* const from = words + kPartialBytes * k;
      float2 first, second;
      if constexpr (kKeepsRemainder) {
        const auto upper = [](u32 word) { return __uint_as_float(word & ~0xFFu); };
        const u32 fourth = __byte_perm(__byte_perm(from[0], from[1], 0x0400), from[2], 0x4210);
        first = {upper(from[0]), upper(from[1])}, second = {upper(from[2]), upper(fourth)};
      } else {
        first = unpack(from[0], Spec::Element{}), second = unpack(from[1], Spec::Element{});
      }
      float* const own = x + 8 * k + 2 * half;
      own[0] += weight * first.x, own[1] += weight * first.y;
      own[4] += weight * second.x, own[5] += weight * second.y;
    }
  }
};

struct Partials {
  uint4* rows;  // Each is divided by its sum of P.
  // A row's largest logit, and its sum of P beside that. A row whose sum is 0 has no entries.
  float2* stats;

  DEVICE void store(u32 partial, const PartialWords& row) const {
#pragma unroll
    for (int i = 0; i < kPartialPieces; ++i) {
      const u32* const x = row.words + 4 * i;
      __stcs(piece(partial, i), uint4{x[0], x[1], x[2], x[3]});
    }
  }

  DEVICE PartialWords load(u32 partial, bool has_entries) const {
    PartialWords row;
#pragma unroll
    for (int i = 0; i < kPartialPieces; ++i) {
      const uint4 x = has_entries ? __ldcs(piece(partial, i)) : uint4{};
      u32* const to = row.words + 4 * i;
      to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
    }
    return row;
  }

 private:
  DEVICE uint4* piece(u32 partial, int i) const {
    const u64 piece = u64{partial / kPartialsTogether} * kPartialPieces + i;
    return rows + (piece * kPartialsTogether + partial % kPartialsTogether) * 4 + lane_index() % 4;
  }
};
