// Parallel loops on XLA's threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace kernels {

// A function of an index, which unlike std::function never allocates.
template <class Result>
struct Call {
  const void* closure = nullptr;
  Result (*invoke)(const void*, int64_t) = nullptr;

  template <class F>
  static Call of(const F& f) {
    return {&f, [](const void* f, int64_t i) -> Result { return (*static_cast<const F*>(f))(i); }};
  }
  Result operator()(int64_t i) const { return invoke(closure, i); }
};

class Team {
 public:
  using Task = void (*)();

  // `start` runs a task on some other thread.
  Team(int threads, std::function<void(Task)> start) : threads_(threads), start_(std::move(start)) {}

  int threads() const { return threads_; }

  // Calls `body(i)` for each i below `count`, on this thread too. A thread mostly gets consecutive values.
  template <class Body>
  void for_each(int64_t count, const Body& body) const {
    run(count, Call<void>::of(body), {});
  }

  // `reads(i)` is where task i starts to stream from memory. Steps repeat, so a helper that waits for its
  // next loop can fetch what that loop read last time.
  template <class Body, class Reads>
  void for_each(int64_t count, const Body& body, const Reads& reads) const {
    run(count, Call<void>::of(body), Call<const uint8_t*>::of(reads));
  }

 private:
  void run(int64_t count, Call<void> body, Call<const uint8_t*> reads) const;

  int threads_;
  std::function<void(Task)> start_;
};

// A thread owns one buffer of each kind: for all the tasks of a loop that it leads, and for its present task.
enum class Scratch { kShared, kPrivate };

// Aligned to a cache line, and valid until this thread asks for the same kind again.
void* scratch(Scratch kind, size_t bytes);

}  // namespace kernels
