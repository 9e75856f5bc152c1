// The multiply-adds. In each step a vector of weights meets one 32-bit word of a row's inputs.
#pragma once

#include "numbers.h"

namespace kernels::LEVEL {

constexpr int kChunkVectors = kChunk / kLanes;

struct FloatDot {
  using Sum = Floats;
  static constexpr int kSteps = 32, kRows = kFloatRows;
  static constexpr bool kInteger = false;

  static INLINE Sum add(Sum sum, Words w, Words x) { return fma(as<Floats>(w), as<Floats>(x), sum); }
  static INLINE void put(uint32_t* words, int index, Floats x) { store(words + index * kLanes, x); }
};

struct Bf16Dot {
  using Sum = Floats;
  static constexpr int kSteps = 16, kRows = kFloatRows;
  static constexpr bool kInteger = false;

#if VECTOR_BYTES == 64
  static INLINE Sum add(Sum sum, Words w, Words x) { return dot_bf16(sum, w, x); }
#endif
  static INLINE void put(uint32_t* words, int index, Floats x) {
    store(words + index * kLanes / 2, convert<uint16_t>(to_bf16(x)));
  }
};

// Inputs of 16 bits. Weights come as the even bytes of a word and then the odd, so inputs go in the order
// 0, 2, 1, 3.
struct WordDot {
  using Sum = Ints;
  static constexpr int kSteps = 16, kRows = kWordRows;
  static constexpr bool kInteger = true;

  static INLINE Sum add(Sum sum, Words w, Words x) { return dot_words(sum, w, x); }
  static INLINE Ints finish(Sum sum) { return sum; }
  static INLINE void put(uint32_t* words, int index, Ints x) {
    const auto fours = as<Vector<uint64_t, kLanes / 4>>(convert<int16_t>(x));
    const auto change = (fours >> 16 ^ fours) & 0xFFFF0000;
    store(words + index * kLanes / 2, fours ^ change ^ change << 16);
  }
};

struct ByteDot {
  using Sum = Ints;
  static constexpr int kSteps = 8, kRows = kByteRows;
  static constexpr bool kInteger = true;

#if VECTOR_BYTES > 16
  static INLINE Sum add(Sum sum, Words w, Words x) { return dot_bytes(sum, w, x); }
  static INLINE Ints finish(Sum sum) { return byte_sums(sum); }
#endif
  static INLINE void put(uint32_t* words, int index, Ints x) {
    store(words + index * kLanes / 4, convert<int8_t>(convert<int16_t>(x)));
  }
};

}  // namespace kernels::LEVEL
