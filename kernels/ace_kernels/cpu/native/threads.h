// A pool of threads that share out a loop. They spin briefly between loops, and then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "vector.h"

class Threads {
 public:
  explicit Threads(int count) : shares_(count) {
    try {
      for (int self = 1; self < count; self++) workers_.emplace_back([this, self] { serve(self); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Threads() { stop(); }

  int count() const { return static_cast<int>(shares_.size()); }

  // Calls body(task) for each task below `tasks`. The caller works too, and never waits for a
  // thread that has not begun: one that is asleep or short of a core just loses its share.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    if (tasks <= 1 || workers_.empty()) {
      for (int task = 0; task < tasks; task++) body(task);
      return;
    }
    for (int i = 0; i < count(); i++) {
      shares_[i].next.store(int64_t{tasks} * i / count(), std::memory_order_relaxed);
      shares_[i].end = int64_t{tasks} * (i + 1) / count();
    }
    const Loop loop{&body, [](const void* f, int task) { (*static_cast<const Body*>(f))(task); }};
    loop_ = &loop;
    started_++;
    wake();
    work(loop, 0);
    loop_ = nullptr;
    caller_waits_ = true;
    await([&] { return working_ == 0; });
    caller_waits_ = false;
  }

 private:
  // Long enough to span the gaps within a step, short enough to leave an idle core to others.
  static constexpr std::chrono::microseconds kSpin{200};

  struct Loop {
    const void* body;
    void (*call)(const void* body, int task);
  };

  // A thread takes consecutive tasks, so that what one prefetches serves the next.
  struct alignas(kCacheLine) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  void work(const Loop& loop, int self) noexcept {
    for (int i = 0; i < count(); i++) {
      Share& share = shares_[(self + i) % count()];
      while (share.next.load(std::memory_order_relaxed) < share.end)
        if (const int task = share.next++; task < share.end) loop.call(loop.body, task);
    }
  }

  void serve(int self) {
    for (uint64_t seen = 0; !stopping_;) {
      await([&] { return started_ != seen || stopping_; });
      seen = started_;
      working_++;  // Before reading loop_, so that the caller cannot leave while this holds it.
      if (const Loop* loop = loop_) work(*loop, self);
      if (--working_ == 0 && caller_waits_) wake();
    }
  }

  template <class Ready>
  void await(const Ready& ready) {
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    do {
      for (int i = 0; i < 32; i++, relax())
        if (ready()) return;
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    sleepers_++;
    changed_.wait(lock, ready);
    sleepers_--;
  }

  void wake() {
    if (sleepers_ == 0) return;
    { std::lock_guard until_they_wait(mutex_); }
    changed_.notify_all();
  }

  void stop() {
    stopping_ = true;
    wake();
    for (std::thread& worker : workers_) worker.join();
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(kCacheLine) std::atomic<uint64_t> started_{0};
  std::atomic<const Loop*> loop_{nullptr};
  std::atomic<bool> stopping_{false};
  alignas(kCacheLine) std::atomic<int> working_{0};
  std::atomic<bool> caller_waits_{false};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};
