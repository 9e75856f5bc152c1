// The integer matmul for many rows on a CPU with few registers. Each chunk of two panels is decoded once into
// the L1 cache, and every row then meets it there. The results equal those of tile.h bit for bit.
#pragma once

#include "tile.h"

namespace kernels::LEVEL {

constexpr int kStagedRows = 96;

template <class Codes>
struct Stage {
  using Dot = typename Codes::Dot;
  static constexpr int kVectors = 4, kRows = 3;

  Words weights[Dot::kSteps][kVectors];
  Floats scales[kVectors], zeros[kVectors];

  template <int kCount, bool kZeroPoints>
  INLINE void add(const Inputs<Dot>* x, Floats (*totals)[kVectors]) {
    asm("" : "+m"(*this));  // Or the compiler copies the stage out of the loop, to a stack of its own.
    Ints sums[kCount][kVectors] = {};
    FOR_ALL (int step = 0; step < Dot::kSteps; ++step) {
      FOR_ALL (int r = 0; r < kCount; ++r) {
        const Words inputs = splat(x[r].words[step]);
        FOR_ALL (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], weights[step][v], inputs);
      }
    }
    FOR_ALL (int r = 0; r < kCount; ++r) {
      const Inputs<Dot> row = x[r];
      FOR_ALL (int v = 0; v < kVectors; ++v) {
        Floats dots = row.value(Dot::finish(&sums[r][v]));
        if (kZeroPoints) dots = fma(zeros[v], splat(row.sum), dots);
        totals[r][v] = fma(dots, scales[v], totals[r][v]);
      }
    }
  }

  template <bool kZeroPoints>
  INLINE void add_rows(int rows, const Inputs<Dot>* x, Floats (*totals)[kVectors]) {
    int r = 0;
    for (; r + kRows <= rows; r += kRows) add<kRows, kZeroPoints>(x + r, totals + r);
    for (; r < rows; ++r) add<1, kZeroPoints>(x + r, totals + r);
  }
};

template <class Codes>
void multiply_staged(int rows, const Layout& layout, const Tile& tile) {
  using Dot = typename Codes::Dot;
  constexpr int kVectors = Stage<Codes>::kVectors,
                kChunkBytes = Dot::kSteps / Codes::kSteps * Codes::kLineBytes;
  const auto* x = static_cast<const Inputs<Dot>*>(tile.x);
  const uint8_t *line = tile.codes, *scales = tile.scales;
  const bool pair = tile.columns > kPanel;  // A last panel without a partner is computed twice.
  const int64_t code_bytes = pair * tile.code_bytes, scale_bytes = pair * tile.scale_bytes;
  const int steps = Dot::kSteps >> is_halved<Codes>(layout);
  Stage<Codes> stage = {};
  Floats totals[kStagedRows][kVectors];
  std::memset(totals, 0, rows * sizeof totals[0]);

  for (int64_t chunks = tile.chunks, left = 0; chunks; --chunks, --left, x += rows) {
    for (int step = 0; step < steps; step += Codes::kSteps, line += Codes::kLineBytes) {
      FOR_ALL (int v = 0; v < kVectors; ++v) {
        const uint8_t* from = line + v / 2 * code_bytes;
        if (v % 2 == 0) __builtin_prefetch(from + kChunkBytes);
        FOR_ALL (int s = 0; s < Codes::kSteps; ++s) stage.weights[step + s][v] = Codes::get(from, v % 2, s);
      }
    }
    if (left == 0) {
      for (int v = 0; v < kVectors; ++v) {
        const uint8_t* group = scales + v / 2 * scale_bytes;
        __builtin_prefetch(group + 128);
        stage.scales[v] = load_scales(layout.scales, group, v % 2);
        if (layout.zero_points) stage.zeros[v] = -load_scales(layout.scales, group, 2 + v % 2);
      }
      scales += layout.group_bytes(kPanel);
      left = layout.group_chunks;
    }
    if (layout.zero_points) {
      stage.template add_rows<true>(rows, x, totals);
    } else {
      stage.template add_rows<false>(rows, x, totals);
    }
  }
  write_results(tile, totals, rows);
}

}  // namespace kernels::LEVEL
