#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

namespace fmha {

// A thread-safe cache that drops the least recently used value when it is full. Threads that want
// the same key wait for one build; other keys are not held up by it.
template <typename Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  template <typename Build>
  std::shared_ptr<const Value> GetOrBuild(const std::string& key, Build build) {
    const std::shared_ptr<Slot> slot = Touch(key);
    const std::lock_guard lock(slot->mutex);
    if (!slot->value) {
      slot->value = std::make_shared<const Value>(build());
      ++builds_;
    }
    return slot->value;
  }

  size_t size() const {
    const std::lock_guard lock(mutex_);
    return slots_.size();
  }
  size_t capacity() const { return capacity_; }
  size_t builds() const { return builds_; }

 private:
  struct Slot {
    std::mutex mutex;
    std::shared_ptr<const Value> value;
  };
  using Order = std::list<std::pair<std::string, std::shared_ptr<Slot>>>;

  std::shared_ptr<Slot> Touch(const std::string& key) {
    Order evicted;  // Declared first, so that it is destroyed after the lock is released.
    const std::lock_guard lock(mutex_);
    if (const auto found = slots_.find(key); found != slots_.end()) {
      order_.splice(order_.begin(), order_, found->second);
      return found->second->second;
    }
    order_.emplace_front(key, std::make_shared<Slot>());
    slots_[key] = order_.begin();
    if (slots_.size() > capacity_) {
      slots_.erase(order_.back().first);
      evicted.splice(evicted.begin(), order_, std::prev(order_.end()));
    }
    return order_.front().second;
  }

  const size_t capacity_;
  std::atomic<size_t> builds_ = 0;
  mutable std::mutex mutex_;
  Order order_;  // Most recently used first.
  std::unordered_map<std::string, typename Order::iterator> slots_;
};

}  // namespace fmha
