// The arguments of the kernel in gaps.cuh. The host includes this too.
#pragma once

namespace fmha::cudnn::gaps {

struct Ragged {
  unsigned* words;
  const int* offsets;
  const int* lengths;
  int tokens, token_elements, token_words;
  unsigned fill;
};

}  // namespace fmha::cudnn::gaps
