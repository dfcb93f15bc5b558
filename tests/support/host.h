// Lets the host's compiler build generated scalar code, with the emulator's forms of CUDA and PTX.
#define FMHA_ELEMENT "bf16"

#include "ptx/basics.cuh"
// It needs the header above.
#include "common/special.cuh"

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
