// The innermost matmul: a few rows against a few panels, in registers. Every output is summed in the order
// of the inputs whatever the tile's shape, so a row's result does not depend on its batch.
#pragma once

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

// What is needed only by the next task goes to the second cache, and leaves the first to this one.
template <bool kSoon = false>
INLINE void prefetch_next(const uint8_t*& ahead, int64_t bytes) {
  for (const uint8_t* end = ahead + bytes; ahead < end; ahead += 64) __builtin_prefetch(ahead, 0, 2 + kSoon);
}

// Writes the first `rows` of a tile's results, as far as the matrix has their columns.
template <int kVectors>
INLINE void write_results(const Tile& tile, const Floats (*results)[kVectors], int rows) {
  const int64_t columns = tile.columns, stride = tile.y_stride;
  float* to = tile.y;
  for (int r = 0; r < rows; ++r, to += stride) {
    FOR_ALL (int v = 0; v < kVectors; ++v) store_some(to + v * kLanes, results[r][v], columns - v * kLanes);
  }
}

// Adds a chunk's integer sums for one panel to their totals. `sums(r, v)` gives a vector of them.
template <int kRows, int kVectors, class Dot, class Sums>
INLINE void add_scaled(const Layout& layout, const uint8_t* group, const Inputs<Dot>* x, const Sums& sums,
                       Floats (&totals)[kRows][kVectors], int panel = 0) {
  __builtin_prefetch(group + 512);
  const Floats scales[] = {load_scales(layout.scales, group, 0), load_scales(layout.scales, group, 1)};
  const auto add = [&](const auto& dots) __attribute__((always_inline)) {
    FOR_ALL (int r = 0; r < kRows; ++r) {
      FOR_ALL (int v = 0; v < 2; ++v) {
        Floats& total = totals[r][2 * panel + v];
        total = fma(dots(x[r].value(sums(r, 2 * panel + v)), r, v), scales[v], total);
      }
    }
  };
  if (__builtin_expect(layout.zero_points, false)) {
    const Floats zeros[] = {-load_scales(layout.scales, group, 2), -load_scales(layout.scales, group, 3)};
    add([&](Floats dots, int r, int v)
            __attribute__((always_inline)) { return fma(zeros[v], splat(x[r].sum), dots); });
  } else {
    add([](Floats dots, int, int) __attribute__((always_inline)) { return dots; });
  }
}

// A constant for the other codes, whose loops then have no test.
template <class Codes>
bool is_halved(const Layout& layout) {
  return std::is_base_of_v<Fp4, Codes> && layout.halved();
}

// Writes a chunk as lines of one step each, and moves `line` past it. The half of a chunk that is not stored
// meets inputs of zero.
template <class Codes>
INLINE void decode_chunk(const uint8_t*& line, bool halved, Words* to) {
  constexpr int kLines = Codes::Dot::kSteps / Codes::kSteps;
  FOR_ALL (int l = 0; l < kLines; ++l) {
    if (l >= kLines / 2 && halved) break;
    Words decoded[2 * Codes::kSteps];
    FOR_ALL (int i = 0; i < 2 * Codes::kSteps; ++i) decoded[i] = Codes::get(line, i % 2, i / 2);
    FOR_ALL (int i = 0; i < 2 * Codes::kSteps; ++i) *to++ = decoded[i];
    line += Codes::kLineBytes;
  }
}

// If it were inlined among other tiles, GCC would keep some of its sums in memory.
template <class Codes, int kRows, int kPanels>
__attribute__((noinline)) void multiply_tile(const Layout& layout, const Tile& tile) {
  using Dot = typename Codes::Dot;
  constexpr int kVectors = 2 * kPanels, kLines = Dot::kSteps / Codes::kSteps;
  const auto* x = static_cast<const Inputs<Dot>*>(tile.x);
  const uint8_t *line = tile.codes, *scales = tile.scales, *ahead = tile.ahead;
  const int64_t code_bytes = tile.code_bytes, ahead_step = tile.ahead_step;
  const uint8_t* const panel_end = line + code_bytes;
  const bool halved = is_halved<Codes>(layout);
  const int64_t group_bytes = layout.group_bytes(kPanel);

  Floats totals[kRows][kVectors];
  FOR_ALL (int r = 0; r < kRows; ++r) {
    FOR_ALL (int v = 0; v < kVectors; ++v) totals[r][v] = Floats{};
  }

  for (int64_t chunks = tile.chunks, left = layout.group_chunks; chunks; --chunks, x += kRows) {
    typename Dot::Sum sums[kRows][kVectors][Dot::kParts] = {};
    if constexpr (!Codes::kScaled) {
      FOR_ALL (int r = 0; r < kRows; ++r) {
        FOR_ALL (int v = 0; v < kVectors; ++v) sums[r][v][0] = totals[r][v];
      }
    }

    // Near the end of its panel, each stream begins on its panel of the next tile.
    const bool wraps = kPanels > 1 && ahead >= panel_end && ahead < panel_end + code_bytes;
    const int64_t jump = wraps ? (kPanels - 1) * code_bytes : 0;
    for (const uint8_t* end = ahead + ahead_step; ahead < end; ahead += 64) {
      FOR_ALL (int p = 0; p < kPanels; ++p) __builtin_prefetch(ahead + jump + p * code_bytes);
    }
    if constexpr (kPanels > 1 && Codes::kScaled) {
      FOR_ALL (int p = 0; p < kPanels; ++p) __builtin_prefetch(scales + (kPanels + p) * tile.scale_bytes);
    }
    const auto add_line = [&](int first_word, int l) __attribute__((always_inline)) {
      FOR_ALL (int step = 0; step < Codes::kSteps; ++step) {
        Words w[kVectors];
        FOR_ALL (int v = 0; v < kVectors; ++v) w[v] = Codes::get(line + v / 2 * code_bytes, v % 2, step);
        FOR_ALL (int r = 0; r < kRows; ++r) {
          FOR_ALL (int part = 0; part < Dot::kParts; ++part) {
            const Broadcast inputs =
                broadcast(x[r].words + first_word, part * Dot::kSteps + l * Codes::kSteps + step);
            FOR_ALL (int v = 0; v < kVectors; ++v)
              sums[r][v][part] = Dot::add(sums[r][v][part], w[v], inputs);
          }
        }
      }
      line += Codes::kLineBytes;
    };
    if constexpr (Dot::kInteger) {
      FOR_ALL (int l = 0; l < kLines; ++l) {
        if (l < kLines / 2 || !halved) add_line(0, l);
      }
    } else {
      constexpr int kAtOnce = ceil_div(kWordsAtOnce, Codes::kSteps);
      FOR_ROLLED (int first = 0; first < kLines; first += kAtOnce) {
        FOR_ALL (int l = 0; l < kAtOnce; ++l) add_line(first * Codes::kSteps, l);
      }
    }

    if constexpr (Dot::kInteger) {
      const auto finished = [&](int r, int v) __attribute__((always_inline)) {
        return Dot::finish(sums[r][v]);
      };
      FOR_ALL (int p = 0; p < kPanels; ++p)
        add_scaled(layout, scales + p * tile.scale_bytes, x, finished, totals, p);
    } else {
      FOR_ALL (int v = 0; v < kVectors; ++v) {
        if constexpr (Codes::kScaled) {
          const uint8_t* group = scales + v / 2 * tile.scale_bytes;
          if (v % 2 == 0) __builtin_prefetch(group + 512);
          const Floats scale = load_scales(layout.scales, group, v % 2);
          FOR_ALL (int r = 0; r < kRows; ++r) totals[r][v] = fma(sums[r][v][0], scale, totals[r][v]);
        } else {
          FOR_ALL (int r = 0; r < kRows; ++r) totals[r][v] = sums[r][v][0];
        }
      }
    }
    if (Codes::kScaled && --left == 0) {
      left = layout.group_chunks;
      scales += group_bytes;
    }
  }

  Floats results[kRows][kVectors];  // A copy, or the totals would live in memory.
  FOR_ALL (int r = 0; r < kRows; ++r) {
    FOR_ALL (int v = 0; v < kVectors; ++v) results[r][v] = totals[r][v];
  }
  write_results(tile, results, kRows);
}

}  // namespace kernels::LEVEL
