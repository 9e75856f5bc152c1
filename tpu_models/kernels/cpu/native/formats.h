// How each type of weight feeds a dot. A line of kLineBytes lasts kSteps steps, and `get` gives the weights
// of one step for the left or the right half of the panel. They stand for (weight - kOffset) * kGain.
#pragma once

#include "dots.h"

namespace kernels::LEVEL {

constexpr int kPanel = 2 * kLanes;

template <class D, int kStepsInLine, int kBytesInLine = 2 * kBytes>
struct Format {
  using Dot = D;
  static constexpr int kSteps = kStepsInLine, kLineBytes = kBytesInLine;
  static constexpr int kOffset = 0;
  static constexpr float kGain = 1;
  static constexpr bool kScaled = Dot::kInteger;
  static constexpr bool kCoded = kStepsInLine > 1;  // Whether `get` does more than load.

  static INLINE Words get(const uint8_t* line, int half, int) { return load<Words>(line + half * kBytes); }
};

using F32 = Format<FloatDot, 1>;
using Bf16Pairs = Format<Bf16Dot, 1>;

struct Bf16 : Format<FloatDot, 2> {
  static INLINE Words get(const uint8_t* line, int half, int step) {
    const Words pairs = F32::get(line, half, 0);
    return step ? pairs & 0xFFFF0000 : pairs << 16;
  }
};

// The words of F16 and Fp8 have 16 bits, which is what the hardware converts from.
struct F16 : Format<FloatDot, 1, kBytes> {
  static INLINE Words get(const uint8_t* line, int half, int) {
    return as<Words>(from_f16(load<Halves>(line + half * kBytes / 2)));
  }
};

struct Fp8 : Format<FloatDot, 2, kBytes> {
  static constexpr float kGain = kFp8Gain;
  static constexpr bool kScaled = true;

  static INLINE Words get(const uint8_t* line, int half, int step) {
    struct Pair {
      Halves half[2];
    };
    const Shorts pairs = load<Shorts>(line);
    return as<Words>(from_f16(as<Pair>(fp8_to_f16<kPanel>(step ? pairs : pairs << 8)).half[half]));
  }
};

struct Int8 : Format<ByteDot, 1> {
  static constexpr int kOffset = kSignedWeights ? 0 : 128;
  static constexpr bool kCoded = kSignedWeights;

  static INLINE Words get(const uint8_t* line, int half, int) {
    return F32::get(line, half, 0) ^ (kSignedWeights ? 0x80808080 : 0);
  }
};

// The low nibbles of a word are its first four inputs.
struct Int4 : Format<ByteDot, 2> {
  static constexpr int kOffset = 8;

  static INLINE Words get(const uint8_t* line, int half, int step) {
    return F32::get(line, half, 0) >> 4 * step & 0x0F0F0F0F;
  }
};

// Twice an e2m1 number is an integer.
struct Fp4 : Int4 {
  static constexpr int kOffset = 12;
  static constexpr float kGain = 0.5;
  static constexpr uint8_t kTable[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  static INLINE Words get(const uint8_t* line, int half, int step) {
    return lookup(kTable, F32::get(line, half, 0) >> 4 * step);
  }
};

// Two ways for a format of bytes to meet inputs of 16 bits.
template <class Bytes>
struct Split : Bytes {
  using Dot = SplitDot;
};

template <class Bytes>
struct Wide : Bytes {
  using Dot = WordDot;
  static constexpr int kSteps = 2 * Bytes::kSteps;

  static INLINE Words get(const uint8_t* line, int half, int step) {
    const Shorts pairs = as<Shorts>(Bytes::get(line, half, step / 2));
    return as<Words>(step % 2 ? pairs >> 8 : pairs & 0xFF);
  }
};

}  // namespace kernels::LEVEL
