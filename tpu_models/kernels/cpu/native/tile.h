// The innermost matmul: a few rows against a panel or two, in registers. Every output is summed in the order
// of the inputs whatever the tile's shape, so a row's result does not depend on its batch.
#pragma once

#include <type_traits>

#include "formats.h"
#include "inputs.h"

namespace kernels::LEVEL {

struct Tile {
  const void* x;  // Inputs[chunks][rows]
  const uint8_t *codes, *scales;
  int64_t chunks, code_bytes, scale_bytes;  // Of a panel.
  float* y;
  int64_t y_stride, columns;
  const uint8_t* ahead;  // Weights to prefetch, `ahead_step` bytes with each chunk.
  int64_t ahead_step;
};

// A constant for the other codes, whose loops then have no test.
template <class Codes>
bool is_halved(const Layout& layout) {
  return std::is_base_of_v<Fp4, Codes> && layout.halved();
}

template <class Codes, int kRows, int kPanels>
void multiply_tile(const Layout& layout, const Tile& tile) {
  using Dot = typename Codes::Dot;
  constexpr int kVectors = 2 * kPanels, kLines = Dot::kSteps / Codes::kSteps;
  const auto* x = static_cast<const Inputs<Dot>*>(tile.x);
  const uint8_t *line = tile.codes, *scales = tile.scales, *ahead = tile.ahead;
  const int64_t code_bytes = tile.code_bytes, ahead_step = tile.ahead_step;
  const bool halved = is_halved<Codes>(layout);
  const int64_t group_bytes = layout.group_bytes(kPanel);

  Floats totals[kRows][kVectors];
  FOR_ALL (int r = 0; r < kRows; ++r) {
    FOR_ALL (int v = 0; v < kVectors; ++v) totals[r][v] = Floats{};
  }

  for (int64_t chunks = tile.chunks, left = layout.group_chunks; chunks; --chunks, x += kRows) {
    typename Dot::Sum sums[kRows][kVectors];
    FOR_ALL (int r = 0; r < kRows; ++r) {
      FOR_ALL (int v = 0; v < kVectors; ++v) {
        if constexpr (Codes::kScaled) {
          sums[r][v] = typename Dot::Sum{};
        } else {
          sums[r][v] = totals[r][v];
        }
      }
    }

    for (const uint8_t* end = ahead + ahead_step; ahead < end; ahead += 64) {
      FOR_ALL (int p = 0; p < kPanels; ++p) __builtin_prefetch(ahead + p * code_bytes);
    }
    const auto add_line = [&](int l) __attribute__((always_inline)) {
      FOR_ALL (int step = 0; step < Codes::kSteps; ++step) {
        Words w[kVectors];
        FOR_ALL (int v = 0; v < kVectors; ++v) w[v] = Codes::get(line + v / 2 * code_bytes, v % 2, step);
        FOR_ALL (int r = 0; r < kRows; ++r) {
          const Words inputs = splat(x[r].words[l * Codes::kSteps + step]);
          FOR_ALL (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], w[v], inputs);
        }
      }
      line += Codes::kLineBytes;
    };
    if constexpr (Dot::kInteger) {
      FOR_ALL (int l = 0; l < kLines; ++l) {
        if (l < kLines / 2 || !halved) add_line(l);
      }
    } else {
      FOR_ROLLED (int l = 0; l < kLines; ++l) add_line(l);
    }

    FOR_ALL (int v = 0; v < kVectors; ++v) {
      if constexpr (Codes::kScaled) {
        const uint8_t* group = scales + v / 2 * tile.scale_bytes;
        if (v % 2 == 0) __builtin_prefetch(group + 512);
        const Floats scale = load_scales(layout.scales, group, v % 2);
        if constexpr (Dot::kInteger) {
          Floats dots[kRows];
          FOR_ALL (int r = 0; r < kRows; ++r) dots[r] = x[r].value(Dot::finish(sums[r][v]));
          if (__builtin_expect(layout.zero_points, false)) {
            const Floats zero = -load_scales(layout.scales, group, 2 + v % 2);
            FOR_ALL (int r = 0; r < kRows; ++r) dots[r] = fma(zero, splat(x[r].sum), dots[r]);
          }
          FOR_ALL (int r = 0; r < kRows; ++r) totals[r][v] = fma(dots[r], scale, totals[r][v]);
        } else {
          FOR_ALL (int r = 0; r < kRows; ++r) totals[r][v] = fma(sums[r][v], scale, totals[r][v]);
        }
      } else {
        FOR_ALL (int r = 0; r < kRows; ++r) totals[r][v] = sums[r][v];
      }
    }
    if (Codes::kScaled && --left == 0) {
      left = layout.group_chunks;
      scales += group_bytes;
    }
  }

  float results[kRows][kVectors * kLanes];
  const bool whole = tile.columns >= kVectors * kLanes;
  FOR_ALL (int r = 0; r < kRows; ++r) {
    float* to = whole ? tile.y + r * tile.y_stride : results[r];
    FOR_ALL (int v = 0; v < kVectors; ++v) store(to + v * kLanes, totals[r][v]);
  }
  if (whole) return;
  for (int r = 0; r < kRows; ++r) std::memcpy(tile.y + r * tile.y_stride, results[r], tile.columns * 4);
}

}  // namespace kernels::LEVEL
