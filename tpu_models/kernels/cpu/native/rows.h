// Reads one output's weights back, which lets an embedding share the head's matrix.
#pragma once

#include "formats.h"

namespace kernels::LEVEL {

template <class Codes>
void read_row_of(const Layout& layout, const Matrix& matrix, int64_t output, float* row) {
  using Byte = std::conditional_t<kSignedWeights, int8_t, uint8_t>;
  constexpr int kPerStep = kChunk / Codes::Dot::kSteps;
  const int half = output % kPanel / kLanes, lane = output % kLanes;
  const uint8_t* line = matrix.codes + output / kPanel * layout.code_bytes(kPanel);
  const uint8_t* scales = matrix.scales + output / kPanel * layout.scale_bytes(kPanel);
  for (int64_t chunk = 0, at = 0; at < layout.inputs; ++chunk, at += layout.block) {
    float values[kChunk], scale = 1, zero = 0;
    for (float* to = values; to < values + (kChunk >> layout.halved()); line += Codes::kLineBytes) {
      for (int step = 0; step < Codes::kSteps; ++step) {
        const uint32_t word = Codes::get(line, half, step)[lane];
        for (int i = 0; i < kPerStep; ++i) *to++ = kPerStep == 1 ? as<float>(word) : Byte(word >> 8 * i);
      }
    }
    if (Codes::kScaled) {
      const uint8_t* group = scales + chunk / layout.group_chunks * layout.group_bytes(kPanel);
      scale = load_scales(layout.scales, group, half)[lane];
      if (layout.zero_points) zero = load_scales(layout.scales, group, 2 + half)[lane];
    }
    for (int i = 0; i < std::min(layout.block, layout.inputs - at); ++i) {
      row[at + i] = ((values[i] - Codes::kOffset) * Codes::kGain - zero) * scale;
    }
  }
}

inline void read_row(const Layout& layout, const Matrix& matrix, int64_t output, float* row) {
  constexpr decltype(&read_row) kReaders[] = {read_row_of<F32>, read_row_of<Bf16>, read_row_of<F16>,
                                              read_row_of<Fp8>, read_row_of<Int8>, read_row_of<Int4>,
                                              read_row_of<Fp4>};
  kReaders[static_cast<int>(layout.codes)](layout, matrix, output, row);
}

}  // namespace kernels::LEVEL
