// A warp's own tiles of 16 tokens in shared memory: their copies, products and stores.
#pragma once
#include "common/operands.cuh"
#include "epilogue/store.cuh"

using Stored = Spec::Stored;
constexpr bool kHoldsFloat32 = sizeof(Stored) == 4;
// Whether each key meets only one row, its column modulo kTileHeads. The GEMMs of float32 are then
// plain FMAs, which take far fewer instructions than splitting it for the tensor cores.
constexpr bool kIsVector = Spec::kIsVector;
static_assert(kColumns == kWarpRows);

// A float32 fragment as three bfloat16 ones, largest first. Those have float32's range, so unlike
// the two float16 parts of common/operands.cuh they need no scales, and no kernel that finds them.
struct Thirds {
  u32 parts[3][4];

  DEVICE void set(int i, float x, float y) {
#pragma unroll
    for (int part = 0; part < 3; ++part) {
      // The first part is truncated, since rounding might overflow.
      parts[part][i] =
          part == 0 ? __byte_perm(__float_as_uint(x), __float_as_uint(y), 0x7632) : pack(x, y);
      const float2 taken = unpack(parts[part][i], bfloat16{});
      x -= taken.x, y -= taken.y;
    }
  }

  DEVICE static Thirds of(const float (&accumulator)[kColumns / 2]) {
    Thirds x;
#pragma unroll
    for (int i = 0; i < 4; ++i) x.set(i, accumulator[2 * i], accumulator[2 * i + 1]);
    return x;
  }

  DEVICE Thirds transpose() const {
    Thirds x;
#pragma unroll
    for (int i = 0; i < 12; ++i)
      x.parts[i / 4][i % 4] = transposed(parts[i / 4][i % 2 * 2 + i % 4 / 2]);
    return x;
  }

  // Adds this times `right` to 16 columns of an accumulator. Tensor cores truncate their sums, so
  // the small terms come first, and the last addition is outside.
  DEVICE void add_product(float* sums, const Thirds& right) const {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      float product[4] = {};
#pragma unroll
      for (int order = 2; order >= 0; --order) {
#pragma unroll
        for (int i = 0; i <= order; ++i) {
          const u32 *const x = parts[i], *const y = right.parts[order - i] + 2 * n;
          warp_mma(product, {x[0], x[2]}, {x[1], x[3]}, {y[0], y[1]});
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * n + i] += product[i];
    }
  }
};

// `corner_of(row)` says where a row lies in its array, and `wanted` has a bit for each row.
template <int kSize>
struct WarpTile : Tile<kWarpRows, kSize * sizeof(Stored) / 2> {
  // Starts the copies. Rows that are not wanted become zeros.
  template <typename CornerOf>
  DEVICE void copy(const TokenView<const Stored>& from, CornerOf corner_of, u32 wanted) {
    for_each_chunk<kWarpRows>(from, corner_of, wanted,
                              [](char* own, const Stored* theirs, bool is_wanted) {
                                start_copy(shared_address(own), theirs, is_wanted);
                              });
  }

  // Sends an accumulator to global memory by way of this tile, so that each store has whole rows.
  // With one half, only the first eight rows may be wanted.
  template <int kHalves, typename CornerOf>
  DEVICE void store(const float (&x)[kSize / 2], const RowFactors& factors,
                    const TokenView<Stored>& to, CornerOf corner_of, u32 wanted) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSize / 2; i += 2) {
      if (half_of(i) >= kHalves) continue;
      const float factor = factors.values[half_of(i)];
      const float2 pair =
          factors.is_live[half_of(i)] ? float2{x[i] * factor, x[i + 1] * factor} : float2{};
      char* const place = at(lane_row(half_of(i)), lane_column() + column_step(i));
      if (kHoldsFloat32) {
        *reinterpret_cast<float2*>(place) = pair;
      } else {
        *reinterpret_cast<u32*>(place) = pack(pair.x, pair.y);
      }
    }
    __syncwarp();
    for_each_chunk<8 * kHalves>(
        to, corner_of, wanted, [](char* own, Stored* theirs, bool is_wanted) {
          if (is_wanted) *reinterpret_cast<uint4*>(theirs) = *reinterpret_cast<uint4*>(own);
        });
  }

  // The dot products of these rows with the other's. In 16 bits they round as in all other kernels.
  DEVICE void dot(float (&result)[kColumns / 2], const WarpTile& other) const {
    if constexpr (kIsVector) {
      vector_dot(result, other);
    } else {
      mma_dot(result, other);
    }
  }

  // sums += `left` times this tile, all in float32.
  DEVICE void add_weighted(float (&sums)[kSize / 2], const Thirds& left) {
    Thirds right;
#pragma unroll
    for (int j = 0; j < kSize / 16; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = lane_column() + i % 2 * 8, column = 16 * j + lane_row(i / 2);
        right.set(i, *reinterpret_cast<float*>(at(row, column)),
                  *reinterpret_cast<float*>(at(row + 1, column)));
      }
      left.add_product(sums + 8 * j, right);
    }
  }

  // A row's two floats in the columns of accumulator entries i and i + 1.
  DEVICE float2 pair(u32 row, int i) const {
    return *reinterpret_cast<const float2*>(at(row, lane_column() + column_step(i)));
  }

 private:
  DEVICE char* at(u32 row, u32 column) const {
    const u32 byte = column * sizeof(Stored);
    char* const panel = const_cast<char*>(this->panels[byte / kRowBytes]);
    return panel + row * kRowBytes + (byte % kRowBytes ^ row % 8 * 16);
  }

  DEVICE void mma_dot(float (&result)[kColumns / 2], const WarpTile& other) const {
#pragma unroll
    for (float& x : result) x = 0;
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      if constexpr (kHoldsFloat32) {
        thirds<true>(k).add_product(result, other.template thirds<false>(k));
      } else {
        u32 left[4];
        this->columns(k).template load<true>(left, 0, 0);
        mma(result, left, other.columns(k), true);
      }
    }
  }

  // Two lanes share each of the other's rows. Every row of the result gets their products.
  DEVICE void vector_dot(float (&result)[kColumns / 2], const WarpTile& other) const {
    const u32 column = lane_index() % kColumns, first = lane_index() / kColumns * 4;
    float4 sums = {};
#pragma unroll
    for (u32 k = 0; k < kSize; k += 8) {
      const float4 x = *reinterpret_cast<float4*>(at(column % Spec::kTileHeads, first + k));
      const float4 y = *reinterpret_cast<float4*>(other.at(column, first + k));
      sums = {fmaf(x.x, y.x, sums.x), fmaf(x.y, y.y, sums.y), fmaf(x.z, y.z, sums.z),
              fmaf(x.w, y.w, sums.w)};
    }
    float sum = (sums.x + sums.y) + (sums.z + sums.w);
    sum += __shfl_xor_sync(kWholeWarp, sum, kColumns);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      result[i] = half_of(i) ? 0 : __shfl_sync(kWholeWarp, sum, lane_column() + column_step(i));
    }
  }

  // The k-th 16 columns, in an order that is the same for both operands.
  template <bool kIsLeft>
  DEVICE Thirds thirds(int k) const {
    u32 first[4], second[4];
    this->columns(2 * k).template load<kIsLeft>(first, 0, 0);
    this->columns(2 * k + 1).template load<kIsLeft>(second, 0, 0);
    Thirds x;
#pragma unroll
    for (int i = 0; i < 4; ++i) x.set(i, __uint_as_float(first[i]), __uint_as_float(second[i]));
    return x;
  }

  // Visits this lane's chunks of 16 bytes, here and in the array.
  template <int kCount, typename T, typename CornerOf, typename Visit>
  DEVICE void for_each_chunk(const TokenView<T>& array, CornerOf corner_of, u32 wanted,
                             Visit visit) {
    constexpr int kEntries = 16 / sizeof(Stored), kChunks = kSize / kEntries;
    constexpr int kLanes = kChunks > 4 ? 8 : kChunks;
    const u32 first = lane_index() % kLanes * kEntries, top = lane_index() / kLanes;
    const u32 corner = top * kRowBytes + (lane_index() % kLanes ^ top % 8) * 16;
    wanted >>= top;
#pragma unroll
    for (int i = 0; i < kCount; i += 32 / kLanes) {
      T* const theirs = array.row(corner_of(top + i)) + first;
      // This is `at`, with all that is known at compile time set apart.
      char* const own = this->panels[0] + (corner ^ i % 8 * 16) + i * kRowBytes;
#pragma unroll
      for (int j = 0; j < kSize; j += kLanes * kEntries) {
        const bool is_last = j + kLanes * kEntries >= kSize;
        if (j + kLanes * kEntries <= kSize || j + first < kSize)
          visit(own + j / (8 * kEntries) * this->kPanelBytes, theirs + j,
                (wanted >> i & 1) && (!is_last || j + first < array.size));
      }
    }
  }
};

// One step's keys and values.
struct KeySlot {
  WarpTile<kHeadSize> keys;
  WarpTile<kValueSize> values;
};
