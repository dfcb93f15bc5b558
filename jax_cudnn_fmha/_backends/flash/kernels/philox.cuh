// Which weights `dropout_rng` keeps. _core/dropout.py defines this, and computes the same bits.
//
// The tests also compile this for the host, so it holds no PTX.
#pragma once

#include "scalar.cuh"

struct alignas(8) DropoutKey {
  u32 low, high;
};

// Philox4x32-7 of Salmon et al. (2011), in place.
DEVICE void philox(u32 (&x)[4], DropoutKey key) {
#pragma unroll
  for (int round = 0; round < 7; ++round) {
    const u64 first = u64{0xD2511F53} * x[0], second = u64{0xCD9E8D57} * x[2];
    x[0] = u32(second >> 32) ^ x[1] ^ key.low, x[1] = u32(second);
    x[2] = u32(first >> 32) ^ x[3] ^ key.high, x[3] = u32(first);
    key.low += 0x9E3779B9, key.high += 0xBB67AE85;
  }
}

// For a query and the one eight after it, over 16 keys. Each bit is set in `kept` of 65536 cases.
DEVICE u32 drawn_word(DropoutKey key, u32 kept, u32 query, u32 first_key) {
  u32 word = 0;
#pragma unroll
  for (u32 call = 0; call < 4; ++call) {
    u32 x[4] = {query, first_key, call, 0};
    philox(x, key);
#pragma unroll
    for (int i = 0; i < 4; ++i) word = kept >> (4 * call + i) & 1 ? word | x[i] : word & x[i];
  }
  return word;
}
