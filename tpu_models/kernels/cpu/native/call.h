// A call of a kernel, as Python describes it: a list of integers, and arrays.
#pragma once

#include <cstring>
#include <stdexcept>

#include "kernels.h"

namespace kernels {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

enum class Kernel { kMatmuls, kGroupedMatmul, kRows, kAttend, kDelta, kRowwise, kProgram };
enum class Dtype { kFloat32, kInt32, kUint8, kBool, kBFloat16, kFloat16 };

constexpr int64_t bytes(Dtype dtype) { return dtype <= Dtype::kInt32 ? 4 : dtype <= Dtype::kBool ? 1 : 2; }

struct Array {
  Dtype dtype;
  void* data;
  const int64_t* shape;
  int64_t rank;

  int64_t size(int64_t axis) const {
    require(axis < rank, "An array has too few axes.");
    return shape[axis];
  }
  int64_t count() const {
    int64_t count = 1;
    for (int64_t axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }
  bool has_shape(std::initializer_list<int64_t> wanted) const {
    return std::equal(shape, shape + rank, wanted.begin(), wanted.end());
  }
};

template <class T, Dtype kDtype>
struct Typed : Array {
  T* const values;

  Typed(const Array& array) : Array(array), values(static_cast<T*>(array.data)) {
    require(dtype == kDtype, "An array has the wrong dtype.");
  }
};
using FloatArray = Typed<float, Dtype::kFloat32>;
using IntArray = Typed<int32_t, Dtype::kInt32>;
using ByteArray = Typed<uint8_t, Dtype::kUint8>;

// A list that is read from the front.
template <class T>
class Queue {
 public:
  Queue(const T* items, int64_t count) : items_(items), count_(count) {}

  int64_t left() const { return count_; }
  const T& next() { return *take(1); }
  const T* take(int64_t count) {
    require(count >= 0 && count <= count_, "A call lacks a setting or an array.");
    count_ -= count;
    return (items_ += count) - count;
  }
  const T& operator[](int64_t index) const {
    require(index >= 0 && index < count_, "A call lacks an array.");
    return items_[index];
  }

 private:
  const T* items_;
  int64_t count_;
};

// The arrays are its arguments and then its results.
struct Call {
  const Level& level;
  const Team& team;
  Queue<int64_t> settings;
  Queue<Array> arrays;

  float next_float() {
    const int32_t bits = settings.next();
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
};

// The first setting names the kernel. Throws `std::invalid_argument` for a size or an index that is wrong.
void run(Call call);

void run_rowwise(Call& call);
void run_program(Call& call);

}  // namespace kernels
