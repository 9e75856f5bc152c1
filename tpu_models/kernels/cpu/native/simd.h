// Vectors. The compiler's operators do most of the work, and each instruction set adds what they cannot say.
#pragma once

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))

// Loops that are unrolled fully, so that their arrays stay in registers; in twos; and not at all.
#define FOR_ALL _Pragma("GCC unroll 32") for
#define FOR_PAIRS _Pragma("GCC unroll 2") for
#define FOR_ROLLED _Pragma("GCC unroll 1") for

namespace kernels::LEVEL {

constexpr int kBytes = VECTOR_BYTES;
constexpr int kLanes = kBytes / 4;

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Shorts = Vector<uint16_t, 2 * kLanes>;
using Halves = Vector<uint16_t>;  // Half a register.

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

template <class To, class From>
INLINE Vector<To> convert(From values) {
  return __builtin_convertvector(values, Vector<To>);
}

template <class T>
INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

template <class V>
INLINE V max(V a, V b) {
  return a > b ? a : b;
}

// Combines the lanes in a fixed order.
template <class T, int N = kLanes, class V, class Op>
INLINE T reduce(V values, Op op) {
  if constexpr (N == 4) {
    values = op(values, V{values[2], values[3], values[0], values[1]});
    return op(values, V{values[1], values[0], values[3], values[2]})[0];
  } else {
    struct Pair {
      Vector<T, N / 2> low, high;
    };
    const Pair pair = as<Pair>(values);
    return reduce<T, N / 2>(op(pair.low, pair.high), op);
  }
}

template <class T>
INLINE T sum_lanes(Vector<T> values) {
  return reduce<T>(values, [](auto a, auto b) { return a + b; });
}

template <class T>
INLINE T max_lane(Vector<T> values) {
  return reduce<T>(values, [](auto a, auto b) { return max(a, b); });
}

// One word of a row's inputs, for every lane. Arm's multiply-adds take it from a lane of another register.
#ifdef __ARM_FEATURE_DOTPROD
constexpr int kWordsAtOnce = 4;
struct Broadcast {
  Words four;
  int lane;
};
INLINE Broadcast broadcast(const uint32_t* words, int index) {
  return {load<Words>(words + index / 4 * 4), index % 4};
}
#else
constexpr int kWordsAtOnce = 1;
using Broadcast = Words;
INLINE Broadcast broadcast(const uint32_t* words, int index) { return splat(words[index]); }
#endif

}  // namespace kernels::LEVEL

#if VECTOR_BYTES == 64
#include "simd_avx512.h"
#elif VECTOR_BYTES == 32
#include "simd_avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "simd_neon.h"
#else
#include "simd_portable.h"
#endif
