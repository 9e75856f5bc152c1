// Intel's AMX, whose eight tile registers hold up to 16 rows of 64 bytes. A panel's lines are tiles as they
// lie.
#pragma once

#include "tile.h"

namespace kernels::LEVEL {

// While one exists, its thread's tile registers are shaped for this dot.
template <class Dot>
class MatrixUnit {
 public:
  // Sums of bfloat16 round in their own way here, so that even one row must come. Those of integers are
  // exact.
  static constexpr int kRows = std::is_same_v<Dot, Bf16Dot> ? 32 : Dot::kInteger ? 16 : 0;
  static constexpr int kFewestRows = Dot::kInteger ? Dot::kRows + 1 : 1;
  static constexpr bool kZipped = false;

  // Tiles 0 to 3 are sums, 4 and 5 inputs, and 6 and 7 weights.
  MatrixUnit() {
    constexpr uint8_t kSteps = Dot::kSteps;
    alignas(64) static constexpr struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 4 * kSteps, 4 * kSteps, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, kSteps, kSteps};
    } kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  ~MatrixUnit() { asm volatile("tilerelease"); }

  // Reads the inputs of whole tiles, and drops the results beyond `rows`. Returns how many panels it has
  // taken.
  template <class Codes = Format<Dot, 1>>
  int multiply(int rows, int64_t panels, const Layout& layout, const Tile& tile) const {
    if constexpr (Dot::kInteger) {
      return multiply_bytes<Codes>(rows, layout, tile), 1;
    } else {
      if (rows <= 16 && panels > 1) return multiply_pairs<1, 2>(rows, tile), 2;
      return (rows > 16 ? multiply_pairs<2, 1> : multiply_pairs<1, 1>)(rows, tile), 1;
    }
  }

 private:
  static constexpr int64_t kLineBytes = 2 * kBytes, kChunkBytes = Dot::kSteps * kLineBytes;

  template <int kTile>
  static INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }
  template <int kTile>
  static INLINE void read(const void* from, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(kTile), "r"(from), "r"(stride) : "memory");
  }
  template <int kTile>
  static INLINE void write(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(kTile), "r"(to), "r"(stride) : "memory");
  }
  template <int kSums, int kInputs, int kWeights>
  static INLINE void add() {
    if constexpr (Dot::kInteger) {
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
    }
  }

  // Stores complete in order, so one to a result that is not cached would hold up those of the next tile.
  static INLINE void prefetch_results(const Tile& tile, int64_t row, int rows) {
    for (int64_t r = 2 * row; r >= 0 && r < std::min<int64_t>(rows, 2 * row + 2); ++r) {
      __builtin_prefetch(tile.y + r * tile.y_stride, 1);
      __builtin_prefetch(tile.y + r * tile.y_stride + kLanes, 1);
    }
  }

  template <int kRowTiles, int kPanels>
  static void multiply_pairs(int rows, const Tile& tile) {
    const auto* x = static_cast<const Inputs<Dot>*>(tile.x);
    const uint8_t *line = tile.codes, *ahead = tile.ahead, *second_ahead = ahead + tile.code_bytes;
    const int64_t ahead_step = tile.ahead_step, code_bytes = tile.code_bytes;
    clear<0>(), clear<1>(), clear<2>(), clear<3>();
    for (int64_t chunks = tile.chunks; chunks; --chunks, x += rows, line += kChunkBytes) {
      prefetch_next<kRowTiles == 1>(ahead, ahead_step);
      prefetch_results(tile, chunks - 8, rows);
      read<4>(x, sizeof *x);
      read<6>(line, kLineBytes), add<0, 4, 6>();
      read<7>(line + kBytes, kLineBytes), add<1, 4, 7>();
      if constexpr (kRowTiles == 2) read<5>(x + 16, sizeof *x), add<2, 5, 6>(), add<3, 5, 7>();
      if constexpr (kPanels == 2) {
        prefetch_next<true>(second_ahead, ahead_step);
        read<6>(line + code_bytes, kLineBytes), add<2, 4, 6>();
        read<7>(line + code_bytes + kBytes, kLineBytes), add<3, 4, 7>();
      }
    }
    Floats results[16 * kRowTiles][2 * kPanels];
    write<0>(&results[0][0], sizeof results[0]), write<1>(&results[0][1], sizeof results[0]);
    if constexpr (kRowTiles * kPanels == 2) {
      Floats* third = kPanels == 2 ? &results[0][2] : &results[16][0];
      write<2>(third, sizeof results[0]), write<3>(third + 1, sizeof results[0]);
    }
    write_results(tile, results, rows);
  }

  // Each chunk has its own scales, so its sums go through memory to the vector unit. Loading, multiplying,
  // storing and scaling are each a chunk behind the last, or each would wait for it.
  template <class Codes>
  static void multiply_bytes(int rows, const Layout& layout, const Tile& tile) {
    constexpr int kLag = 2;
    constexpr bool kSplit = Dot::kParts == 2;
    const auto* x = static_cast<const Inputs<Dot>*>(tile.x);
    const uint8_t *codes = tile.codes, *scales = tile.scales, *ahead = tile.ahead;
    const Layout own = layout;  // A copy stays in registers across the tile instructions.
    const int64_t chunks = tile.chunks, ahead_step = tile.ahead_step, group_bytes = own.group_bytes(kPanel);
    Ints sums[2][2][Dot::kParts][16];
    Floats totals[16][2] = {};
    Words decoded[4][2 * Dot::kSteps];
    const auto decode = [&](int64_t c) __attribute__((always_inline)) {
      if (Codes::kCoded && c < chunks) decode_chunk<Codes>(codes, is_halved<Codes>(own), decoded[c & 3]);
    };
    decode(0), decode(1);
    for (int64_t c = -1, left = own.group_chunks; c < chunks + kLag; ++c) {
      if (c > 0 && c <= chunks) {
        auto& last = sums[(c - 1) & 1];
        write<0>(last[0][0], kBytes), write<1>(last[1][0], kBytes);
        if constexpr (kSplit) write<2>(last[0][1], kBytes), write<3>(last[1][1], kBytes);
      }
      if (c >= 0 && c < chunks) {
        clear<0>(), add<0, 4, 6>(), clear<1>(), add<1, 4, 7>();
        if constexpr (kSplit) clear<2>(), add<2, 5, 6>(), clear<3>(), add<3, 5, 7>();
      }
      if (c + 1 < chunks) {
        const Inputs<Dot>* inputs = x + (c + 1) * rows;
        read<4>(inputs->words, sizeof *x);
        if constexpr (kSplit) read<5>(inputs->words + Dot::kSteps, sizeof *x);
        const auto* line = Codes::kCoded ? reinterpret_cast<const uint8_t*>(decoded[(c + 1) & 3])
                                         : codes + (c + 1) * kChunkBytes;
        read<6>(line, kLineBytes), read<7>(line + kBytes, kLineBytes);
        decode(c + 3);
        prefetch_next(ahead, ahead_step);
        prefetch_results(tile, chunks - 4 - c, rows);
      }
      if (c < kLag) continue;
      const auto finished = [&](int r, int v) __attribute__((always_inline)) {
        const auto& parts = sums[(c - kLag) & 1][v];
        const Ints both[] = {parts[0][r], parts[kSplit][r]};
        return Dot::finish(both);
      };
      add_scaled(own, scales, x + (c - kLag) * rows, finished, totals);
      if (--left == 0) {
        left = own.group_chunks;
        scales += group_bytes;
      }
    }
    Floats results[16][2];
    FOR_ALL (int i = 0; i < 32; ++i) results[i / 2][i % 2] = totals[i / 2][i % 2];
    write_results(tile, results, rows);
  }
};

}  // namespace kernels::LEVEL
