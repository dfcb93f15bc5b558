// cuDNN's launch for one set of buffers, kept so that it can be repeated without cuDNN.
//
// cuDNN clears a counter before its kernel, which stalls the GPU for over two microseconds, and
// it is slow on the host. Beside a pass over a cache both show. A kernel of ours that runs first
// anyway can clear the counter, whereas launching the CUDA graph itself would add a longer gap.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <vector>

namespace fmha::cudnn {

// Device memory to be set to zero.
struct Cleared {
  static constexpr unsigned kMostBytes = 256;

  unsigned char* data = nullptr;
  unsigned bytes = 0;
};

class Recording {
 public:
  // `populate` fills an empty CUDA graph, and says whether it could.
  explicit Recording(const std::function<bool(CUgraph)>& populate);

  // Only a single kernel is, with at most a small clearing before it.
  bool is_repeatable() const { return is_repeatable_; }
  // The caller does this ahead of each `Repeat`.
  Cleared cleared() const { return cleared_; }
  // Not for a stream that is being captured, whose graph could outlive the kernel's code.
  void Repeat(CUstream stream) const;

 private:
  bool ReadNodes();
  bool ReadClearing(CUgraphNode node);
  bool ReadKernel(CUgraphNode node);

  // Owns the kernel's arguments.
  std::shared_ptr<CUgraph_st> graph_;
  bool is_repeatable_ = false;
  Cleared cleared_;
  CUDA_KERNEL_NODE_PARAMS kernel_ = {};
  std::vector<CUlaunchAttribute> attributes_;
};

}  // namespace fmha::cudnn
