// Runs a block's threads as fibers, each until it has to wait at a barrier or a warp collective.
//
// The fiber that became ready last runs first. So one warp gets as far ahead of the others as the
// barriers allow, and the order of warps and lanes reverses at each barrier. Both make a missing
// barrier show. Results are the same on every run.

// The fortified longjmp refuses to switch stacks.
#undef _FORTIFY_SOURCE

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cfenv>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "runtime/runtime.h"

namespace emulator {

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr size_t kStackBytes = 512 * 1024, kStackGuardBytes = 64 * 1024;
constexpr int kNamedBarriers = 16;

// Switches go through _longjmp, because swapcontext makes a system call each time.
struct Fiber {
  jmp_buf start, paused;
  bool has_started;
};

// The threads that wait at one barrier, in the order of their arrival.
using Waiting = std::vector<unsigned>;

struct Warp {
  Waiting waiting;
  WarpOperation operation;
  void* lanes[kLanes];
};

struct Block {
  const Launch* launch;
  unsigned live_threads;
  std::vector<unsigned> ready;
  Warp warps[kMostThreads / kLanes];
  // Barrier 0 is that of __syncthreads.
  Waiting barriers[kNamedBarriers];
  bool votes, last_votes;
  const char* failure;
};

Fiber fibers[kMostThreads];
unsigned fiber_count;
Block block;
jmp_buf host;

[[noreturn]] void RunNext() {
  if (block.ready.empty()) {
    if (block.live_threads > 0) Fail("deadlock: threads wait at a barrier that others never reach");
    _longjmp(host, 1);
  }
  threadIdx.x = block.ready.back();
  block.ready.pop_back();
  Fiber& fiber = fibers[threadIdx.x];
  const bool had_started = fiber.has_started;
  fiber.has_started = true;
  _longjmp(had_started ? fiber.paused : fiber.start, 1);
}

void Wait(Waiting& waiting) {
  waiting.push_back(threadIdx.x);
  if (!_setjmp(fibers[threadIdx.x].paused)) RunNext();
}

void Release(Waiting& waiting) {
  block.ready.insert(block.ready.end(), waiting.begin(), waiting.end());
  waiting.clear();
}

void ReleaseBlock() {
  block.last_votes = block.votes;
  block.votes = false;
  Release(block.barriers[0]);
}

// A fiber is made once, and each block starts it anew from `start`.
void FiberMain() {
  if (!_setjmp(fibers[fiber_count].start)) _longjmp(host, 1);
  block.launch->kernel.run(block.launch->arguments);
  // __syncthreads does not wait for threads that have exited.
  if (--block.live_threads == block.barriers[0].size()) ReleaseBlock();
  RunNext();
}

void AddFiber() {
  void* const stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack, kStackGuardBytes, PROT_NONE);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  // Stacks whose tops are staggered do not compete for the same sets of the CPU's cache.
  context.uc_stack.ss_size = kStackBytes - fiber_count % 64 * 1088;
  makecontext(&context, FiberMain, 0);
  if (!_setjmp(host)) setcontext(&context);
  ++fiber_count;
}

void RunBlock(const Launch& launch) {
  block = {&launch, launch.threads};
  ResetSharedMemory(launch);
  for (unsigned i = 0; i < launch.threads; ++i) {
    fibers[i].has_started = false;
    block.ready.push_back(blockIdx.x % 2 ? i : launch.threads - 1 - i);
  }
  if (!_setjmp(host)) RunNext();
}

// While it exists, a kernel's fault fails the launch instead of ending the process.
class FaultTrap {
 public:
  FaultTrap() {
    owner_ = std::this_thread::get_id();
    struct sigaction action = {};
    action.sa_handler = Handle;
    action.sa_flags = SA_NODEFER;
    for (int signal : kSignals) sigaction(signal, &action, &previous_[signal]);
  }

  ~FaultTrap() { Restore(); }

 private:
  static void Restore() {
    for (int signal : kSignals) sigaction(signal, &previous_[signal], nullptr);
  }

  static void Handle(int signal) {
    // Another thread's fault is not the kernel's. It recurs under the previous handler.
    if (std::this_thread::get_id() != owner_) return Restore();
    if (signal == SIGFPE) Fail("integer division by zero");
    if (signal == SIGSEGV || signal == SIGBUS) Fail("access out of range, or a write to an input");
    Fail("misaligned access, or an index outside its array");
  }

  // The compiler's checks raise SIGILL on x86-64, and SIGTRAP on AArch64.
  static constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
  static inline struct sigaction previous_[NSIG];
  static inline std::thread::id owner_;
};

// XLA's threads flush subnormal floats to zero, and a GPU does not.
class DefaultFloatMode {
 public:
  DefaultFloatMode() { std::fegetenv(&previous_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatMode() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_;
};

}  // namespace

void Fail(const char* reason) {
  block.failure = reason;
  _longjmp(host, 1);
}

void JoinWarp(WarpOperation operation, void* own) {
  Warp& warp = block.warps[threadIdx.x / kLanes];
  if (!warp.waiting.empty() && warp.operation != operation) {
    Fail("the lanes of a warp are at different collectives");
  }
  warp.operation = operation;
  warp.lanes[threadIdx.x % kLanes] = own;
  if (warp.waiting.size() + 1 < kLanes) return Wait(warp.waiting);
  operation(warp.lanes);
  Release(warp.waiting);
}

bool SyncBlock(bool vote) {
  block.votes |= vote;
  block.barriers[0].size() + 1 < block.live_threads ? Wait(block.barriers[0]) : ReleaseBlock();
  return block.last_votes;
}

void SyncNamed(int id, int threads) {
  if (id < 1 || id >= kNamedBarriers) Fail("a named barrier's id must be from 1 to 15");
  Waiting& waiting = block.barriers[id];
  int(waiting.size()) + 1 < threads ? Wait(waiting) : Release(waiting);
}

void Run(const Launch& launch) {
  if (launch.blocks == 0 || launch.threads == 0 || launch.threads > kMostThreads) {
    throw std::runtime_error("no GPU takes this grid");
  }
  while (fiber_count < launch.threads) AddFiber();
  gridDim = {launch.blocks, 1, 1};
  blockDim = {launch.threads, 1, 1};
  const FaultTrap trap;
  const DefaultFloatMode mode;
  for (blockIdx.x = 0; blockIdx.x < launch.blocks; ++blockIdx.x) {
    RunBlock(launch);
    if (block.failure) {
      throw std::runtime_error("block " + std::to_string(blockIdx.x) + ", thread " +
                               std::to_string(threadIdx.x) + ": " + block.failure);
    }
  }
}

}  // namespace emulator
