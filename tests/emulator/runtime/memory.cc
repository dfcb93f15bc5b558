// Guarded buffers, a block's shared memory, and the asynchronous copies into it.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>
#include <optional>
#include <vector>

#include "runtime/runtime.h"

namespace emulator {
namespace {

constexpr size_t kGuardBytes = 16 << 20;
constexpr unsigned kCopyBytes = 16;
// As on a GPU, the driver's own kilobyte comes first, so no valid address is 0.
constexpr unsigned kFirstSharedAddress = 1024;

struct Copy {
  void* to;
  char bytes[kCopyBytes];
  int group;
};

// One thread's copies that no wait has covered yet, oldest first.
struct Copies {
  std::vector<Copy> pending;
  int committed_groups;
};

std::optional<GuardedMemory> shared;
unsigned shared_bytes;
Copies copies[kMostThreads];

size_t RoundUp(size_t x, size_t multiple) { return (x + multiple - 1) / multiple * multiple; }

}  // namespace

GuardedMemory::GuardedMemory(size_t bytes, size_t alignment)
    : bytes_(bytes), accessible_bytes_(RoundUp(bytes, sysconf(_SC_PAGESIZE))) {
  void* const all = mmap(nullptr, accessible_bytes_ + 2 * kGuardBytes, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (all == MAP_FAILED) throw std::bad_alloc();
  first_page_ = static_cast<char*>(all) + kGuardBytes;
  mprotect(first_page_, accessible_bytes_, PROT_READ | PROT_WRITE);
  std::memset(first_page_, kPoison, accessible_bytes_);
  data_ = first_page_ + accessible_bytes_ - RoundUp(bytes, alignment);
}

GuardedMemory::~GuardedMemory() {
  munmap(first_page_ - kGuardBytes, accessible_bytes_ + 2 * kGuardBytes);
}

void GuardedMemory::MakeReadOnly() { mprotect(first_page_, accessible_bytes_, PROT_READ); }

bool GuardedMemory::HasIntactMargins() const {
  const auto is_poison = [](unsigned char x) { return x == kPoison; };
  return std::all_of(first_page_, data_, is_poison) &&
         std::all_of(data_ + bytes_, first_page_ + accessible_bytes_, is_poison);
}

void ResetSharedMemory(const Launch& launch) {
  if (!shared || shared_bytes != launch.shared_bytes) shared.emplace(launch.shared_bytes, 1024);
  shared_bytes = launch.shared_bytes;
  std::fill_n(shared->data(), shared_bytes, kPoison);
  std::fill(launch.kernel.static_begin, launch.kernel.static_end, kPoison);
  for (unsigned i = 0; i < launch.threads; ++i) copies[i].pending.clear();
}

char* SharedMemory() { return shared->data(); }

unsigned SharedAddress(const void* pointer) {
  return static_cast<const char*>(pointer) - shared->data() + kFirstSharedAddress;
}

void* SharedBytes(unsigned address, unsigned bytes) {
  const uint64_t offset = address - kFirstSharedAddress;
  if (offset + bytes > shared_bytes) Fail("access outside the block's dynamic shared memory");
  if (address % bytes) Fail("misaligned access to shared memory");
  return shared->data() + offset;
}

// A copy may land at any time before its wait, so until then its destination holds poison. That
// shows both a read that comes too early, and a copy into a slot that others still read.
void StartCopy(unsigned to, const void* from) {
  if (reinterpret_cast<uintptr_t>(from) % kCopyBytes) Fail("cp.async from a misaligned address");
  Copies& own = copies[threadIdx.x];
  Copy copy = {SharedBytes(to, kCopyBytes), {}, own.committed_groups};
  if (from) std::memcpy(copy.bytes, from, kCopyBytes);
  std::memset(copy.to, kPoison, kCopyBytes);
  own.pending.push_back(copy);
}

void CommitCopies() { ++copies[threadIdx.x].committed_groups; }

void WaitForCopies(int still_running) {
  auto& [pending, committed_groups] = copies[threadIdx.x];
  auto copy = pending.begin();
  for (; copy != pending.end() && copy->group < committed_groups - still_running; ++copy) {
    std::memcpy(copy->to, copy->bytes, kCopyBytes);
  }
  pending.erase(pending.begin(), copy);
}

}  // namespace emulator
