// What the runtime's files share.
#pragma once

#include <cstddef>

#include "device.h"

namespace emulator {

constexpr unsigned kMostThreads = 1024;
// Memory that nothing has written holds this byte, which reads as NaN in every float dtype.
constexpr int kPoison = 0xFF;

struct Launch {
  const Kernel& kernel;
  unsigned blocks, threads, shared_bytes;
  const void* arguments;
};

// Runs the blocks one after another. Throws std::runtime_error if the kernel fails.
void Run(const Launch& launch);

// Waits for the whole warp. The last lane to arrive then runs `operation` once, on what each lane
// passed as `own`.
using WarpOperation = void (*)(void* const* lanes);
void JoinWarp(WarpOperation operation, void* own);

// Gives a new block poisoned shared memory, and no copies under way.
void ResetSharedMemory(const Launch& launch);

// Poisoned memory between two inaccessible regions. Its end touches the second, up to the
// alignment, so an overrun faults at once.
class GuardedMemory {
 public:
  GuardedMemory(size_t bytes, size_t alignment);
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory();

  char* data() const { return data_; }
  void MakeReadOnly();
  // Whether the bytes that fill the first and the last page are still poison.
  bool HasIntactMargins() const;

 private:
  size_t bytes_, accessible_bytes_;
  char *first_page_, *data_;
};

}  // namespace emulator
