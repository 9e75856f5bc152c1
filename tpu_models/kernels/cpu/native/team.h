// Parallel loops on XLA's threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace kernels {

class Team {
 public:
  using Task = void (*)();

  // `start` runs a task on some other thread.
  Team(int threads, std::function<void(Task)> start) : threads_(threads), start_(std::move(start)) {}

  int threads() const { return threads_; }

  // Calls `body(i)` for each i below `count`, on this thread too. A thread mostly gets consecutive values.
  template <class Body>
  void for_each(int64_t count, const Body& body) const {
    run(count, &body, [](const void* body, int64_t i) { (*static_cast<const Body*>(body))(i); });
  }

 private:
  void run(int64_t count, const void* body, void (*call)(const void*, int64_t)) const;

  int threads_;
  std::function<void(Task)> start_;
};

// A thread owns one buffer of each kind: for all the tasks of a loop that it leads, and for its present task.
enum class Scratch { kShared, kPrivate };

// Aligned to a cache line, and valid until this thread asks for the same kind again.
void* scratch(Scratch kind, size_t bytes);

}  // namespace kernels
