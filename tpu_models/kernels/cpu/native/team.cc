// A decode step is hundreds of loops of some tens of microseconds, which is what it takes to wake a thread.
// So a helper lingers after a loop, and returns to XLA's pool only when no other follows.
#include "team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <thread>

namespace kernels {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kLinger = std::chrono::microseconds(200);
constexpr int kShares = 64;
constexpr int kLoops = 4;  // XLA runs independent calls side by side.

struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

struct alignas(64) Loop {
  std::atomic<bool> open{false};
  std::atomic<int> visitors{0};
  std::atomic<int> tickets{0};
  int shares = 0;
  const void* body = nullptr;
  void (*call)(const void*, int64_t) = nullptr;
  Share share[kShares];
  std::atomic<bool> taken{false};

  // Finishes one share, then helps with the others.
  void work(int first) {
    for (int s = 0; s < shares; ++s) {
      Share& mine = share[(first + s) % shares];
      for (int64_t i; (i = mine.next.fetch_add(1, std::memory_order_relaxed)) < mine.end;) call(body, i);
    }
    open = false;
  }
};

Loop loops[kLoops];
std::atomic<int> helpers{0};

void relax(int spins) {
  if (spins % 256 == 255) std::this_thread::yield();  // The awaited thread may need this core.
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void help() {
  auto deadline = Clock::now() + kLinger;
  for (int spins = 0; spins % 16 || Clock::now() < deadline; relax(spins++)) {
    for (Loop& loop : loops) {
      if (!loop.open) continue;
      ++loop.visitors;
      if (loop.open) loop.work(++loop.tickets);
      --loop.visitors;
      deadline = Clock::now() + kLinger;
      spins = 0;
    }
  }
  --helpers;
}

Loop* take_loop() {
  for (Loop& loop : loops) {
    if (!loop.taken.exchange(true)) return &loop;
  }
  return nullptr;
}

}  // namespace

void Team::run(int64_t count, const void* body, void (*call)(const void*, int64_t)) const {
  const int shares = std::min<int64_t>({count, threads_, kShares});
  Loop* loop = shares > 1 ? take_loop() : nullptr;
  if (!loop) {
    for (int64_t i = 0; i < count; ++i) call(body, i);
    return;
  }
  loop->shares = shares;
  loop->body = body;
  loop->call = call;
  loop->tickets.store(0, std::memory_order_relaxed);
  for (int s = 0; s < shares; ++s) {
    loop->share[s].next.store(count * s / shares, std::memory_order_relaxed);
    loop->share[s].end = count * (s + 1) / shares;
  }
  loop->open = true;
  for (int missing = shares - 1 - helpers; missing > 0; --missing) {
    ++helpers;
    start_(help);
  }
  loop->work(0);
  for (int spins = 0; loop->visitors; ++spins) relax(spins);
  loop->taken = false;
}

void* scratch(Scratch kind, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  struct Buffer {
    std::unique_ptr<Line[]> lines;
    size_t count = 0;
  };
  thread_local Buffer buffers[2];
  Buffer& buffer = buffers[static_cast<int>(kind)];
  if (const size_t count = bytes / sizeof(Line) + 1; buffer.count < count) {
    buffer.lines.reset(new Line[count]);
    buffer.count = count;
  }
  return buffer.lines.get();
}

}  // namespace kernels
