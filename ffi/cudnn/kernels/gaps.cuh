// Fills the gaps of up to three ragged outputs, one for each row of blocks. See ../gaps.h.
//
// A warp takes one token, and seeks the last slot that starts at or before it.
#include "gaps_arguments.h"

using fmha::cudnn::gaps::Ragged;

extern "C" __global__ void fmha_fill_gaps(Ragged first, Ragged second, Ragged third, int slots) {
  const Ragged x = blockIdx.y == 0 ? first : blockIdx.y == 1 ? second : third;
  const long long token = (1LL * blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (token >= x.tokens) return;
  const long long element = token * x.token_elements;
  int after = 0;
  for (int end = slots; after < end;) {
    const int middle = (after + end) / 2;
    if (x.offsets[middle] <= element)
      after = middle + 1;
    else
      end = middle;
  }
  const int slot = after - 1;
  if (slot >= 0 && element < x.offsets[slot] + 1LL * x.lengths[slot] * x.token_elements) return;
  for (int word = threadIdx.x % 32; word < x.token_words; word += 32) {
    x.words[token * x.token_words + word] = x.fill;
  }
}
