#include "cudnn/executable.h"

#include <string>
#include <vector>

#include "common/driver.h"
#include "cudnn/plan.h"

namespace fmha::cudnn {
namespace {

void* Checked(const DeviceBuffer& buffer, const Tensor& tensor) {
  if (buffer.bytes < tensor.bytes) {
    throw std::invalid_argument("the description gives '" + tensor.name + "' " +
                                std::to_string(tensor.bytes) + " bytes, but its buffer holds " +
                                std::to_string(buffer.bytes));
  }
  return buffer.data;
}

void RunPlan(const Plan& plan, int device, CUstream stream, const Buffers& buffers) {
  const Description& description = plan.description;
  if (buffers.inputs.size() != description.inputs.size() ||
      buffers.results.size() != description.outputs.size() + 1) {
    throw std::invalid_argument("the call's buffers are not the described ones and a workspace");
  }
  std::vector<void*> pointers;
  for (size_t i = 0; i < description.inputs.size(); ++i) {
    pointers.push_back(Checked(buffers.inputs[i], description.inputs[i]));
  }
  for (size_t i = 0; i < description.outputs.size(); ++i) {
    pointers.push_back(Checked(buffers.results[i], description.outputs[i]));
  }
  const DeviceBuffer& workspace = buffers.results.back();
  if (workspace.bytes < plan.workspace_bytes) {
    throw std::invalid_argument(
        "this GPU and cuDNN need a workspace of " + std::to_string(plan.workspace_bytes) +
        " bytes, but the program reserves " + std::to_string(workspace.bytes) +
        ". Export it again on this set-up.");
  }
  Execute(plan, device, stream, pointers, workspace.data);
}

class PlanExecutable : public Executable {
 public:
  PlanExecutable(std::shared_ptr<const Plan> plan, int device)
      : plan_(std::move(plan)), device_(device) {}

  Pass pass() const override { return plan_->description.pass; }

  void Run(CUstream stream, const Buffers& buffers) const override {
    RunPlan(*plan_, device_, stream, buffers);
  }

 private:
  std::shared_ptr<const Plan> plan_;
  int device_;
};

// cuDNN loads a plan's kernels at their first launch, which would wait for the device in a run.
void WarmUp(const Plan& plan, int device, const Buffers& buffers) {
  try {
    Rehearse(device, [&](CUstream stream) { RunPlan(plan, device, stream, buffers); });
  } catch (const std::exception&) {
    // XLA does not promise usable buffers before the call runs. A real fault recurs in the run.
  }
}

}  // namespace

std::unique_ptr<Executable> Load(std::string_view description, int device, const Buffers& buffers) {
  std::shared_ptr<const Plan> plan = GetPlan(description, device);
  std::call_once(*plan->rehearsed, [&] { WarmUp(*plan, device, buffers); });
  return std::make_unique<PlanExecutable>(std::move(plan), device);
}

}  // namespace fmha::cudnn
