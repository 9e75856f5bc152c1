// Turns rows of float32 activations into what a dot consumes.
#pragma once

#include "dots.h"

namespace kernels::LEVEL {

// One row's inputs for one chunk.
template <class Dot, bool = Dot::kInteger>
struct Inputs {
  uint32_t words[Dot::kSteps];
};

// AMX loads a part's words faster if they lie in one cache line.
template <class Dot>
struct alignas(kBytes == 64 ? 32 : 4) Inputs<Dot, true> {
  uint32_t words[Dot::kParts * Dot::kSteps];
  float scale;
  float sum;   // Of the inputs, for zero points.
  float bias;  // Cancels the offset that makes the weights unsigned.

  // The chunk's dot products, which still lack their zero points and the weights' scales.
  INLINE Floats value(Ints dots) const { return fma(convert<float>(dots), splat(scale), splat(bias)); }
};

// Writes a row's chunks `stride` records apart. Where integer weights meet activations that are not int8,
// each chunk becomes 16-bit fixed point, which errs by about 2^-16 of its largest magnitude.
template <class Dot>
void prepare_row(const Layout& layout, int offset, float gain, const float* row, Inputs<Dot>* to,
                 int stride) {
  const Type rounding = layout.rounding;
  float scale = 1;
  for (int64_t at = 0, group_end = 0; at < layout.inputs; at += layout.block, to += stride) {
    const int64_t count = std::min(layout.block, layout.inputs - at);
    Floats x[kChunkVectors];
    FOR_ALL (int v = 0; v < kChunkVectors; ++v) x[v] = load_some(row + at + v * kLanes, count - v * kLanes);

    if (rounding != Type::kNone && at == group_end) {
      scale = symmetric_scale(row + at, layout.rounding_group, rounding == Type::kInt8 ? 127 : 448);
      group_end += layout.rounding_group;
    }
    if (rounding == Type::kFP8) {
      FOR_ALL (int v = 0; v < kChunkVectors; ++v) {
        x[v] = from_fp8(convert<uint16_t>(to_fp8(x[v] / scale))) * kFp8Gain * scale;
      }
    }

    if constexpr (Dot::kInteger) {
      Ints most = {};
      FOR_ALL (int v = 0; v < kChunkVectors; ++v) most = max(most, magnitude(x[v]));
      const float step = rounding == Type::kInt8 ? scale : scale_of(most, kLargestWord);
      Words sums = {};
      FOR_ALL (int v = 0; v < kChunkVectors; ++v) {
        const Ints codes = to_integer(x[v] / step);
        Dot::put(to->words, v, codes);
        sums += as<Words>(codes);
      }
      to->scale = step * gain;
      to->sum = static_cast<int32_t>(sum_lanes<uint32_t>(sums)) * step;
      to->bias = -offset * gain * to->sum;
    } else {
      FOR_ALL (int v = 0; v < kChunkVectors; ++v) {
        if (rounding == Type::kInt8) x[v] = convert<float>(to_integer(x[v] / scale)) * scale;
        Dot::put(to->words, v, x[v] * gain);
      }
    }
  }
}

}  // namespace kernels::LEVEL
