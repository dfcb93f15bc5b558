// What a generated score_mod returns. The variant defines kPartials first.
#pragma once

#include "common/scalar.cuh"

// Which entries of a tile add to the same entry of a term's gradient. For a look-up, any may.
enum Along { kKey, kQuery, kDistance, kLookUp };

// A score's place among the tokens of terms. In 64 bits, the compiler folds the constant part of
// each into the address of a load.
struct Indices {
  i64 query, key, distance;
};

struct Modified {
  // The logit, and its derivative by the score.
  float value, slope;
  // Its derivatives by the values that it loaded and that get a gradient. For a look-up, also the
  // value's place in its term.
  float partials[kPartials > 0 ? kPartials : 1];
  i64 offsets[kPartials > 0 ? kPartials : 1];
};
