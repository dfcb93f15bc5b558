// What a kernel asks of the emulated GPU. runtime/ implements it, compiled once and optimised.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

constexpr int kLanes = 32;

struct Index {
  unsigned x, y, z;
};

// CUDA's built-in variables, for the thread that is running.
extern Index threadIdx, blockIdx, blockDim, gridDim;

// Ends the launch with an error, which reaches Python as an exception.
[[noreturn]] void Fail(const char* reason);

// A kernel's library exports one of these for each kernel. See EXPORT_KERNEL in cuda.h.
struct Kernel {
  void (*run)(const void* arguments);
  unsigned argument_bytes, argument_alignment;
  // Where the library keeps the static __shared__ arrays.
  char *static_begin, *static_end;
};

// Barriers. SyncBlock returns whether any thread's vote is true.
bool SyncBlock(bool vote);
void SyncNamed(int id, int threads);
void SyncWarp();

// Collectives of a whole warp.
unsigned long long Shuffle(unsigned long long value, int source_lane);
int WarpMax(int value);
void LoadMatrices(unsigned row_address, unsigned* fragment, bool transposed);
void Mma(float* d, const unsigned* a, const unsigned* b, bool is_bfloat16);

// Dynamic shared memory. SharedBytes fails unless the access is aligned and within the launch's.
char* SharedMemory();
unsigned SharedAddress(const void* pointer);
void* SharedBytes(unsigned address, unsigned bytes);

// cp.async of 16 bytes, which are zeros if `from` is null.
void StartCopy(unsigned to, const void* from);
void CommitCopies();
void WaitForCopies(int still_running);

}  // namespace emulator
#pragma GCC visibility pop
