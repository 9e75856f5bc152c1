// Cuts products into tiles, and shares them among threads.
#pragma once

#include "staged.h"

namespace kernels::LEVEL {

constexpr int64_t kCachedBytes = 128 << 10;  // Of weights or inputs that stay in the L2 cache.

template <class Codes, int kRows = Codes::Dot::kRows>
void multiply_rows(int rows, const Layout& layout, const Tile& tile) {
  if (rows == kRows) return multiply_tile<Codes, kRows, 1>(layout, tile);
  if constexpr (kRows > 1) multiply_rows<Codes, kRows - 1>(rows, layout, tile);
}

// Rows are dealt evenly to the fewest tiles that hold them.
struct RowTiles {
  int64_t first, rows, count;

  RowTiles(const Product& product, int most)
      : first(product.first), rows(product.rows), count(ceil_div(rows, most)) {}
  int64_t start(int64_t tile) const { return first + rows * tile / count; }
  int size(int64_t tile) const { return start(tile + 1) - start(tile); }
};

// Staging pays from about this many rows, and only where registers are few.
template <class Dot>
bool staged(const Product& product) {
  return Dot::kInteger && kBytes < 64 && product.rows >= 12;
}

template <class Dot>
RowTiles row_tiles(const Product& product) {
  return {product, staged<Dot>(product) ? kStagedRows : Dot::kRows};
}

template <class Codes>
void multiply_panels(const Layout& layout, const Product& product, const Inputs<typename Codes::Dot>* inputs,
                     int64_t begin, int64_t end) {
  const RowTiles tiles = row_tiles<typename Codes::Dot>(product);
  const Matrix& matrix = product.matrix;
  const int64_t chunks = layout.chunks();
  Tile tile;
  tile.chunks = chunks;
  tile.code_bytes = layout.code_bytes(kPanel);
  tile.scale_bytes = layout.scale_bytes(kPanel);
  tile.y_stride = matrix.outputs;
  // A lone tile prefetches just ahead of itself. Several each fetch their part of the next task's weights.
  tile.ahead_step = ceil_div(tile.code_bytes / chunks, tiles.count);
  const uint8_t* next = matrix.codes + end * tile.code_bytes;

  for (int64_t t = 0; t < tiles.count; ++t) {
    const int64_t row = tiles.start(t);
    const int rows = tiles.size(t);
    // One panel has too few sums for so few rows to hide the latency of a float multiply-add.
    const bool paired = !Codes::Dot::kInteger && rows <= 2;
    tile.x = inputs + row * chunks;
    for (int64_t panel = begin; panel < end; ++panel) {
      tile.codes = matrix.codes + panel * tile.code_bytes;
      tile.scales = matrix.scales + panel * tile.scale_bytes;
      tile.y = product.y + row * matrix.outputs + panel * kPanel;
      tile.columns = matrix.outputs - panel * kPanel;
      tile.ahead = tiles.count == 1 ? tile.codes + (paired ? 512 : 1536) : next;
      next += tile.code_bytes / tiles.count;
      if constexpr (Codes::Dot::kInteger) {
        if (staged<typename Codes::Dot>(product)) {
          multiply_staged<Codes>(rows, layout, tile);
          ++panel;
          continue;
        }
      } else {
        if (paired && panel + 1 < end) {
          (rows == 1 ? multiply_tile<Codes, 1, 2> : multiply_tile<Codes, 2, 2>)(layout, tile);
          ++panel;
          continue;
        }
      }
      multiply_rows<Codes>(rows, layout, tile);
    }
  }
}

template <class Codes>
void multiply(const Team& team, const Layout& layout, const float* x, const std::vector<Product>& products) {
  using Dot = typename Codes::Dot;
  struct Rows {
    int64_t first;
    int count;
  };
  struct Panels {
    const Product* product;
    int64_t begin, end;
  };
  const int64_t chunks = layout.chunks();
  int64_t rows = 0, all_panels = 0;
  for (const Product& product : products) all_panels += ceil_div(product.matrix.outputs, kPanel);

  std::vector<Rows> row_tasks;
  std::vector<Panels> tasks;
  tasks.reserve(all_panels);
  for (const Product& product : products) {
    const RowTiles tiles = row_tiles<Dot>(product);
    if (product.first >= rows) {  // Otherwise it shares its rows with the last product.
      for (int64_t t = 0; t < tiles.count; ++t) row_tasks.push_back({tiles.start(t), tiles.size(t)});
      rows = product.first + product.rows;
    }
    // Inputs that overflow the cache are read once for as many panels as it holds.
    int64_t step = tiles.count == 1 || staged<Dot>(product) ? 2 : 1;
    if (!staged<Dot>(product) && product.rows * chunks * int64_t{sizeof(Inputs<Dot>)} > kCachedBytes) {
      step = std::max(step,
                      std::min(kCachedBytes / layout.code_bytes(kPanel), all_panels / 12 / team.threads()));
    }
    const int64_t panels = ceil_div(product.matrix.outputs, kPanel);
    for (int64_t p = 0; p < panels; p += step) tasks.push_back({&product, p, std::min(panels, p + step)});
  }

  auto* inputs = static_cast<Inputs<Dot>*>(scratch(Scratch::kShared, rows * chunks * sizeof(Inputs<Dot>)));
  team.for_each(row_tasks.size(), [&](int64_t i) {
    const auto [first, count] = row_tasks[i];
    for (int r = 0; r < count; ++r) {
      prepare_row<Dot>(layout, Codes::kOffset, Codes::kGain, x + (first + r) * layout.inputs,
                       inputs + first * chunks + r, count);
    }
  });
  team.for_each(tasks.size(), [&](int64_t i) {
    multiply_panels<Codes>(layout, *tasks[i].product, inputs, tasks[i].begin, tasks[i].end);
  });
}

template <class Bytes>
void multiply_integers(const Team& team, const Layout& layout, const float* x,
                       const std::vector<Product>& products) {
  if constexpr (kHasWideByteDot || (kByteRows > 0 && std::is_same_v<Bytes, Int4>)) {
    if (layout.rounding == Type::kInt8) return multiply<Bytes>(team, layout, x, products);
  }
  multiply<Wide<Bytes>>(team, layout, x, products);
}

inline bool all_zero(const float* x, int64_t count) {
  Words any = {};
  for (int64_t i = 0; i < count; i += kLanes) any |= as<Words>(load_some(x + i, count - i));
  return max_lane<uint32_t>(any << 1) == 0;
}

// Trailing rows of zeros are padding, and cost nothing more than writing their results.
inline void skip_padding(const Layout& layout, const float* x, std::vector<Product>& products) {
  int64_t first = 0, end = 0, last = 0;
  for (Product& product : products) {
    if (product.first != first || product.first + product.rows != end) {
      first = product.first;
      last = end = first + product.rows;
      while (last > first && all_zero(x + (last - 1) * layout.inputs, layout.inputs)) --last;
    }
    const int64_t outputs = product.matrix.outputs;
    std::fill(product.y + last * outputs, product.y + end * outputs, 0.0f);
    product.rows = last - product.first;
  }
  const auto empty = [](const Product& product) { return product.rows == 0; };
  products.erase(std::remove_if(products.begin(), products.end(), empty), products.end());
}

inline void matmul(const Team& team, const Layout& layout, const float* x, std::vector<Product>& products) {
  skip_padding(layout, x, products);
  switch (layout.codes) {
    case Type::kF32:
      return multiply<F32>(team, layout, x, products);
    case Type::kBF16:
      return multiply<std::conditional_t<kHasBf16Dot, Bf16Pairs, Bf16>>(team, layout, x, products);
    case Type::kF16:
      return multiply<F16>(team, layout, x, products);
    case Type::kFP8:
      return multiply<Fp8>(team, layout, x, products);
    case Type::kInt8:
      return multiply_integers<Int8>(team, layout, x, products);
    case Type::kInt4:
      return multiply_integers<Int4>(team, layout, x, products);
    default:
      return multiply_integers<Fp4>(team, layout, x, products);
  }
}

}  // namespace kernels::LEVEL
