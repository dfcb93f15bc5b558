// The instructions that a warp executes together, with the fragment layouts of the PTX manual.
#include <algorithm>
#include <cstdint>

#include "halves.h"
#include "runtime/runtime.h"

namespace emulator {
namespace {

// Runs kOperation once for the warp, on every lane's operands.
template <auto kOperation, typename Operands>
Operands Together(Operands own) {
  JoinWarp([](void* const* lanes) { kOperation(reinterpret_cast<Operands* const*>(lanes)); }, &own);
  return own;
}

struct ShuffleOperands {
  unsigned long long value;
  int source_lane;
  unsigned long long result;
};

void ShuffleLanes(ShuffleOperands* const* lanes) {
  for (int i = 0; i < kLanes; ++i) lanes[i]->result = lanes[lanes[i]->source_lane]->value;
}

void MaxOfLanes(int* const* lanes) {
  int largest = *lanes[0];
  for (int i = 0; i < kLanes; ++i) largest = std::max(largest, *lanes[i]);
  for (int i = 0; i < kLanes; ++i) *lanes[i] = largest;
}

struct LoadOperands {
  unsigned row_address;
  unsigned* fragment;
};

// Lane 8m + r names row r of matrix m. Lane 4r + c gets entries 2c and 2c + 1 of each row r.
template <bool kTransposed>
void LoadLanes(LoadOperands* const* lanes) {
  for (int m = 0; m < 4; ++m) {
    const uint16_t* rows[8];
    for (int r = 0; r < 8; ++r) {
      rows[r] = static_cast<uint16_t*>(SharedBytes(lanes[8 * m + r]->row_address, 16));
    }
    const auto entry = [&](int r, int c) -> unsigned {
      return kTransposed ? rows[c][r] : rows[r][c];
    };
    for (int i = 0; i < kLanes; ++i) {
      lanes[i]->fragment[m] = entry(i / 4, i % 4 * 2) | entry(i / 4, i % 4 * 2 + 1) << 16;
    }
  }
}

struct MmaOperands {
  float* d;
  const unsigned *a, *b;
};

// Tensor cores round their sums towards zero, a bias that the kernels have to keep in bounds.
float Truncated(double x) {
  constexpr uint64_t kDroppedBits = (uint64_t{1} << 29) - 1;
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, x) & ~kDroppedBits);
}

// mma.m16n8k16.
template <float kWiden(unsigned)>
void MultiplyLanes(MmaOperands* const* lanes) {
  double a[16][16], b[16][8], product[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const MmaOperands& own = *lanes[lane];
    for (int half = 0; half < 2; ++half) {
      const int quad = lane / 4, k = lane % 4 * 2 + half;
      const auto widened = [&](unsigned pair) { return kWiden(pair >> 16 * half & 0xFFFF); };
      for (int i = 0; i < 4; ++i) a[quad + i % 2 * 8][k + i / 2 * 8] = widened(own.a[i]);
      for (int i = 0; i < 2; ++i) b[k + i * 8][quad] = widened(own.b[i]);
    }
  }
  for (int row = 0; row < 16; ++row) {
    typedef double Row __attribute__((vector_size(sizeof(b[0])), aligned(8)));
    Row sums = {};
    for (int k = 0; k < 16; ++k) sums += a[row][k] * *reinterpret_cast<Row*>(b[k]);
    *reinterpret_cast<Row*>(product[row]) = sums;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    float* const d = lanes[lane]->d;
    for (int i = 0; i < 4; ++i) {
      d[i] = Truncated(d[i] + product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
    }
  }
}

}  // namespace

void SyncWarp() {
  JoinWarp([](void* const*) {}, nullptr);
}

unsigned long long Shuffle(unsigned long long value, int source_lane) {
  return Together<ShuffleLanes>(ShuffleOperands{value, source_lane}).result;
}

int WarpMax(int value) { return Together<MaxOfLanes>(value); }

void LoadMatrices(unsigned row_address, unsigned* fragment, bool transposed) {
  const LoadOperands own = {row_address, fragment};
  transposed ? Together<LoadLanes<true>>(own) : Together<LoadLanes<false>>(own);
}

void Mma(float* d, const unsigned* a, const unsigned* b, bool is_bfloat16) {
  const MmaOperands own = {d, a, b};
  is_bfloat16 ? Together<MultiplyLanes<FromBfloat16>>(own)
              : Together<MultiplyLanes<FromFloat16>>(own);
}

}  // namespace emulator
