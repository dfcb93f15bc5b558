#include "cudnn/recording.h"

#include <iterator>

#include "common/symbols.h"

namespace fmha::cudnn {
namespace {

bool IsOfType(CUgraphNode node, CUgraphNodeType expected) {
  CUgraphNodeType type;
  FMHA_CALL(Driver(), cuGraphNodeGetType, node, &type);
  return type == expected;
}

CUlaunchAttribute Attribute(CUgraphNode node, CUlaunchAttributeID id) {
  CUlaunchAttribute attribute = {};
  attribute.id = id;
  FMHA_CALL(Driver(), cuGraphKernelNodeGetAttribute, node, id, &attribute.value);
  return attribute;
}

}  // namespace

Recording::Recording(const std::function<bool(CUgraph)>& populate) {
  CUgraph graph;
  FMHA_CALL(Driver(), cuGraphCreate, &graph, 0);
  graph_.reset(graph, FMHA_FIND(Driver(), cuGraphDestroy));
  is_repeatable_ = populate(graph) && ReadNodes();
}

bool Recording::ReadNodes() {
  // The spare places show when there are too many.
  CUgraphNode nodes[3], roots[2];
  size_t count = std::size(nodes), root_count = std::size(roots);
  FMHA_CALL(Driver(), cuGraphGetNodes, graph_.get(), nodes, &count);
  FMHA_CALL(Driver(), cuGraphGetRootNodes, graph_.get(), roots, &root_count);
  if (root_count != 1 || count > 2) return false;
  if (count == 1) return ReadKernel(roots[0]);
  return ReadClearing(roots[0]) && ReadKernel(nodes[0] == roots[0] ? nodes[1] : nodes[0]);
}

bool Recording::ReadClearing(CUgraphNode node) {
  if (!IsOfType(node, CU_GRAPH_NODE_TYPE_MEMSET)) return false;
  CUDA_MEMSET_NODE_PARAMS fill;
  FMHA_CALL(Driver(), cuGraphMemsetNodeGetParams, node, &fill);
  const size_t bytes = fill.width * fill.elementSize;
  if (fill.value != 0 || fill.height != 1 || bytes > Cleared::kMostBytes) return false;
  cleared_ = {reinterpret_cast<unsigned char*>(fill.dst), static_cast<unsigned>(bytes)};
  return true;
}

bool Recording::ReadKernel(CUgraphNode node) {
  if (!IsOfType(node, CU_GRAPH_NODE_TYPE_KERNEL)) return false;
  FMHA_CALL(Driver(), cuGraphKernelNodeGetParams, node, &kernel_);
  if (!kernel_.func) kernel_.func = reinterpret_cast<CUfunction>(kernel_.kern);
  // The other attributes are hints, which leave the result as it is.
  const CUlaunchAttribute cluster = Attribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  if (cluster.value.clusterDim.x) attributes_.push_back(cluster);
  return !Attribute(node, CU_LAUNCH_ATTRIBUTE_COOPERATIVE).value.cooperative;
}

void Recording::Repeat(CUstream stream) const {
  static const auto launch = FMHA_FIND(Driver(), cuLaunchKernelEx);
  const CUDA_KERNEL_NODE_PARAMS& k = kernel_;
  const CUlaunchConfig config = {k.gridDimX,
                                 k.gridDimY,
                                 k.gridDimZ,
                                 k.blockDimX,
                                 k.blockDimY,
                                 k.blockDimZ,
                                 k.sharedMemBytes,
                                 stream,
                                 const_cast<CUlaunchAttribute*>(attributes_.data()),
                                 static_cast<unsigned>(attributes_.size())};
  Check("cuLaunchKernelEx", launch(&config, k.func, k.kernelParams, k.extra));
}

}  // namespace fmha::cudnn
