// The random bits of `dropout_rng`. _core/dropout.py defines them, and computes the same.
//
// The tests also compile this for the host, so it holds no PTX.
#pragma once

#include "common/scalar.cuh"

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

DEVICE u32 rotated(u32 x, int by) { return x << by | x >> (32 - by); }

// The keep bits of `query` and `query + 8` over 16 keys. Each is set in `kept` of 65536 cases.
//
// An entry's 16-bit random number has a high byte of its own. Its low byte, which decides in 1 of
// 256 cases, is the XOR of two other entries' high bytes. So the rate is exact and any two entries
// are independent, for half the multiplications.
DEVICE u32 drawn_word(DropoutKey key, u32 kept, u32 query, u32 first_key) {
  u32 x[2][4] = {{query, first_key, 0, 0}, {query, first_key, 1, 0}}, word = 0;
  philox(x[0], key), philox(x[1], key);
#pragma unroll
  for (int bit = 0; bit < 16; ++bit) {
    const u32 drawn = x[bit % 8 / 4][bit % 4], random = bit < 8 ? drawn ^ rotated(drawn, 7) : drawn;
    if (bit == 8) word = rotated(word, 11);
    word = kept >> bit & 1 ? word | random : word & random;
  }
  return word;
}
