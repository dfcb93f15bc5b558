// Split-KV: runs a forward pass over a long KV cache as many short, unmasked ones.
//
// The keys that every row of an example sees are its interior. One kernel of ours cuts that into
// splits, which cuDNN takes as a batch, with the heads of a group as rows. Another attends to the
// few keys on either side, and merges all by their logsumexps. No key that no row sees is read.
// In XLA the same takes a dozen launches, which add a tenth to the time for a cache of 500 MB.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <vector>

#include "cudnn/description.h"
#include "cudnn/kernels/split_kv_arguments.h"

namespace fmha::cudnn {

// The graph that cuDNN runs for a description with `splits`.
Description DescribeSplits(const Description& whole);

class SplitKv {
 public:
  // Compiles the kernels, once for each device. Call it outside stream capture.
  SplitKv(const Description& whole, int device);

  // The bytes at the front of the workspace that hold the graph's tensors other than K and V.
  int64_t scratch_bytes() const { return scratch_bytes_; }

  // Takes the buffers of the whole description, and returns those of the graph.
  std::vector<void*> GraphBuffers(const std::vector<void*>& buffers, void* scratch) const;
  // The arguments of both Split and Merge.
  split_kv::Arguments Bind(const std::vector<void*>& buffers,
                           const std::vector<void*>& graph_buffers) const;
  void Split(split_kv::Arguments a, CUstream stream, bool capturing) const;
  void Merge(split_kv::Arguments a, CUstream stream, bool capturing) const;

 private:
  Description whole_, graph_;
  split_kv::Arguments sizes_;
  CUfunction split_, merge_;
  // Whether the GPU has programmatic dependent launch.
  bool early_;
  // For each tensor of the graph, its offset in the scratch memory, or -1 for K and V.
  std::vector<int64_t> places_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace fmha::cudnn
