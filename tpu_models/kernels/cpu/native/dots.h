// The multiply-adds. In each step a vector of weights meets one 32-bit word of each part of a row's inputs.
#pragma once

#include <type_traits>

#include "numbers.h"

namespace kernels::LEVEL {

constexpr int kChunkVectors = kChunk / kLanes;

// Inputs of 16 bits stay within this, so that each is the sum of a signed byte and 256 times another.
constexpr int kLargestWord = 127 * 257;

struct FloatDot {
  using Sum = Floats;
  static constexpr int kSteps = 32, kParts = 1, kRows = kFloatRows;
  static constexpr bool kInteger = false;

  static INLINE Sum add(Sum sum, Words w, Words x) { return fma(as<Floats>(w), as<Floats>(x), sum); }
  template <class Lane>
  static INLINE Sum add(Sum sum, Words w, Lane x) {
    return fma(as<Floats>(w), x, sum);
  }
  static INLINE void put(uint32_t* words, int index, Floats x) { store(words + index * kLanes, x); }
};

struct Bf16Dot {
  using Sum = Floats;
  static constexpr int kSteps = 16, kParts = 1, kRows = kFloatRows;
  static constexpr bool kInteger = false;

  template <class Input>
  static INLINE Sum add(Sum sum, Words w, Input x) {
    return dot_bf16(sum, w, x);
  }
  static INLINE void put(uint32_t* words, int index, Floats x) {
    store(words + index * kLanes / 2, convert<uint16_t>(to_bf16(x)));
  }
};

// Inputs of 8 bits.
struct ByteDot {
  using Sum = Ints;
  static constexpr int kSteps = 8, kParts = 1, kRows = kByteRows;
  static constexpr bool kInteger = true;

  template <class Input>
  static INLINE Sum add(Sum sum, Words w, Input x) {
    return dot_bytes(sum, w, x);
  }
  template <class Vector>
  static INLINE Ints finish(const Vector* sums) {
    return byte_sums(sums[0]);
  }
  static INLINE void put(uint32_t* words, int index, Ints x) {
    store(words + index * kLanes / 4,
          kBytes == 64 ? convert<int8_t>(x) : convert<int8_t>(convert<int16_t>(x)));
  }
};

// Inputs of 16 bits as two parts, their low bytes and their high, where byte sums have 32 bits.
struct SplitDot : ByteDot {
  static constexpr int kParts = 2, kRows = kWordRows;

  static INLINE Ints finish(const Sum* sums) { return sums[0] + sums[1] * 256; }
  static INLINE void put(uint32_t* words, int index, Ints x) {
    ByteDot::put(words, index, x);
    ByteDot::put(words + kSteps, index, (x + 128) >> 8);
  }
};

// Inputs of 16 bits. Weights come as the even bytes of a word and then the odd, so inputs go in the order
// 0, 2, 1, 3.
struct WordDot {
  using Sum = Ints;
  static constexpr int kSteps = 16, kParts = 1, kRows = kWordRows;
  static constexpr bool kInteger = true;

  template <class Input>
  static INLINE Sum add(Sum sum, Words w, Input x) {
    return dot_words(sum, w, x);
  }
  static INLINE Ints finish(const Sum* sums) { return sums[0]; }
  static INLINE void put(uint32_t* words, int index, Ints x) {
    const auto fours = as<Vector<uint64_t, kLanes / 4>>(convert<int16_t>(x));
    const auto change = (fours >> 16 ^ fours) & 0xFFFF0000;
    store(words + index * kLanes / 2, fours ^ change ^ change << 16);
  }
};

}  // namespace kernels::LEVEL
