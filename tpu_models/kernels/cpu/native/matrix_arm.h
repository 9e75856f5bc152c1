// Arm's i8mm and bfloat16 matrix instructions. Each does two steps of a dot for two rows and two columns, and
// rounds as those steps do, so the results equal those of tile.h bit for bit.
#pragma once

#include "tile.h"

namespace kernels::LEVEL {

template <class Dot>
class MatrixUnit {
 public:
  static constexpr int kRows = std::is_same_v<Dot, Bf16Dot> ? 8 : std::is_same_v<Dot, ByteDot> ? 4 : 0;
  static constexpr int kFewestRows = 12;
  static constexpr bool kZipped = true;

  // Each two lines of a decoded chunk become one vector for each two columns.
  static INLINE void zip(Words* chunk) {
    FOR_ALL (int line = 0; line < Dot::kSteps; line += 2) {
      Words* to = chunk + 2 * line;
      const Words first[] = {to[0], to[1]}, second[] = {to[2], to[3]};
      FOR_ALL (int half = 0; half < 2; ++half) {
        to[2 * half] = vzip1q_u32(first[half], second[half]);
        to[2 * half + 1] = vzip2q_u32(first[half], second[half]);
      }
    }
  }

  // Reads the inputs of a whole tile, and drops the results beyond `rows`. Takes one panel.
  int multiply(int rows, int64_t, const Layout& layout, const Tile& tile) const {
    const auto* x = static_cast<const Inputs<Dot>*>(tile.x);
    const auto* w = reinterpret_cast<const Words*>(tile.codes);
    const uint8_t *scales = tile.scales, *ahead = tile.ahead;
    Floats totals[kRows][2] = {};
    Sum sums[kRows / 2][4] = {};
    const auto row = [&](int r, int v) __attribute__((always_inline)) {
      return halves(r % 2, sums[r / 2][2 * v], sums[r / 2][2 * v + 1]);
    };
    for (int64_t chunks = tile.chunks, left = layout.group_chunks; chunks; --chunks, x += rows) {
      prefetch_next(ahead, tile.ahead_step);
      FOR_ROLLED (int step = 0; step < Dot::kSteps; step += 4, w += 8) {
        FOR_ALL (int pair = 0; pair < kRows / 2; ++pair) {
          const Words upper = load<Words>(x[2 * pair].words + step),
                      lower = load<Words>(x[2 * pair + 1].words + step);
          FOR_ALL (int half = 0; half < 2; ++half) {
            const Words inputs = halves(half, upper, lower);
            FOR_ALL (int c = 0; c < 4; ++c) sums[pair][c] = add(sums[pair][c], inputs, w[4 * half + c]);
          }
        }
      }
      if constexpr (Dot::kInteger) {
        add_scaled(layout, scales, x, row, totals);
        FOR_ALL (int i = 0; i < 2 * kRows; ++i) sums[i / 4][i % 4] = Sum{};
        if (--left == 0) {
          left = layout.group_chunks;
          scales += layout.group_bytes(kPanel);
        }
      }
    }
    if constexpr (!Dot::kInteger) {
      FOR_ALL (int i = 0; i < 2 * kRows; ++i) totals[i / 2][i % 2] = row(i / 2, i % 2);
    }
    write_results(tile, totals, rows);
    return 1;
  }

 private:
  using Sum = typename Dot::Sum;

  // The first or the second half of one vector, and then that of another.
  template <class V>
  static INLINE V halves(int second, V a, V b) {
    const uint64x2_t left = as<uint64x2_t>(a), right = as<uint64x2_t>(b);
    return as<V>(second ? vzip2q_u64(left, right) : vzip1q_u64(left, right));
  }

  static INLINE Ints add(Ints sums, Words x, Words w) {
    return vmmlaq_s32(sums, as<int8x16_t>(x), as<int8x16_t>(w));
  }
  static INLINE Floats add(Floats sums, Words x, Words w) {
    return vbfmmlaq_f32(sums, as<bfloat16x8_t>(x), as<bfloat16x8_t>(w));
  }
};

}  // namespace kernels::LEVEL
