// The types of a generated score_mod. The generated prefix defines kPartials first.
#pragma once

#include "common/scalar.cuh"

// The axis along which a term's gradient lies. The scores that share a key, a query or a distance
// add to one entry. For a look-up, any scores may.
enum Along { kKey, kQuery, kDistance, kLookUp };

// A score's index in the terms of each side. In 64 bits, the compiler folds the constant part of
// each into the address of a load.
struct Indices {
  i64 query, key, distance;
};

struct Modified {
  // The logit, and its derivative by the score.
  float value, slope;
  // The logit's derivatives by the loaded values that get a gradient. For a look-up, `offsets` has
  // the value's place in its term.
  float partials[kPartials > 0 ? kPartials : 1];
  i64 offsets[kPartials > 0 ? kPartials : 1];
};
