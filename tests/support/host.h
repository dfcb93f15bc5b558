// Lets the host's compiler build generated code.
#include <math.h>
#include <string.h>

#define DEVICE inline
#define __ldg(from) *(from)
#define __fmul_rn(x, y) (x) * (y)
#define __dmul_rn(x, y) (x) * (y)
#define __fadd_rn(x, y) (x) + (y)
#define __dadd_rn(x, y) (x) + (y)
#define __umul64hi(x, y) u64(static_cast<unsigned __int128>(u64(x)) * u64(y) >> 64)
#define opaque_select(condition, x, y) ((condition) ? (x) : (y))
#define fast_exp2(x) exp2f(x)
#define fast_quotient(x, y) ((x) / (y))
#define fast_reciprocal(x) (1 / (x))
#define fast_sqrt(x) sqrtf(x)
#define __popcll(x) __builtin_popcountll(x)
#define __clzll(x) ((x) ? __builtin_clzll(x) : 64)

#include "common/special.cuh"

// By bisection.
inline double erfinv(double y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  double x = 0;
  for (double step = 4; step > 1e-17 && erf(x) != y; step /= 2) x += erf(x) < y ? step : -step;
  return x;
}

template <typename Result, typename Function>
void over_grid(Function function, const Term* terms, const int* shape, Result* results) {
  for (Position at = {}; at.batch < shape[0]; ++at.batch) {
    for (at.head = 0; at.head < shape[1]; ++at.head) {
      for (at.query = 0; at.query < shape[2]; ++at.query) {
        for (at.key = 0; at.key < shape[3]; ++at.key) *results++ = function(terms, at);
      }
    }
  }
}
