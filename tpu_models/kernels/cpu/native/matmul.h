// Cuts products into runs of panels, and shares them among threads.
#pragma once

#include "panels.h"

namespace kernels::LEVEL {

// What the CPU has beyond the rest of its level.
struct Extensions {
  bool bf16_dot, matrix_unit;
};

// Inputs that overflow the L2 cache are read once for as many panels as it holds.
template <class Dot>
int64_t panels_in_task(const Layout& layout, const RowTiles& tiles, int64_t panels_each) {
  if (tiles.count == 1 && tiles.method == Method::kDirect)
    return std::max(2, panels_at_once<Dot>(tiles.rows));
  if (tiles.count == 1 || tiles.method == Method::kStaged) return 2;
  const int64_t cached = tiles.method == Method::kMatrix ? 512 << 10 : 128 << 10;
  if (tiles.rows * layout.chunks() * int64_t{sizeof(Inputs<Dot>)} <= cached) return 1;
  const int64_t bytes = tiles.method == Method::kDirect ? layout.code_bytes(kPanel)
                                                        : layout.chunks() * Dot::kSteps * 2 * kBytes;
  return std::max<int64_t>(
      1, std::min(cached / bytes, panels_each / (tiles.method == Method::kMatrix ? 4 : 12)));
}

template <class Codes>
void multiply(const Team& team, const Layout& layout, const float* x, const std::vector<Product>& products,
              Extensions has) {
  using Dot = typename Codes::Dot;
  struct Rows {
    int64_t first;
    int count;
  };
  struct Task {
    size_t product;
    int64_t begin, end;
  };
  const int64_t chunks = layout.chunks();
  int64_t rows = 0, all_panels = 0;
  for (const Product& product : products) all_panels += ceil_div(product.matrix.outputs, kPanel);

  std::vector<RowTiles> tilings;
  std::vector<Rows> row_tasks;
  std::vector<Task> tasks;
  tilings.reserve(products.size());
  tasks.reserve(all_panels);
  for (const Product& product : products) {
    const RowTiles& tiles = tilings.emplace_back(row_tiles<Codes>(product, has.matrix_unit));
    if (product.first >= rows) {  // Otherwise it shares its rows with the last product.
      for (int64_t t = 0; t < tiles.count; ++t) row_tasks.push_back({tiles.start(t), tiles.size(t)});
      rows = product.first + product.rows;
    }
    const int64_t step = panels_in_task<Dot>(layout, tiles, all_panels / team.threads());
    const int64_t panels = ceil_div(product.matrix.outputs, kPanel);
    // Long tasks are dealt evenly, so that the threads end together. Staging needs whole pairs.
    const int64_t count = step > 2 ? std::min(panels, round_up(ceil_div(panels, step), team.threads()))
                                   : ceil_div(panels, step);
    const auto start = [&](int64_t i) { return step > 2 ? panels * i / count : std::min(panels, i * step); };
    for (int64_t i = 0; i < count; ++i) tasks.push_back({tilings.size() - 1, start(i), start(i + 1)});
  }

  // A matrix unit reads whole tiles of rows, and so past the last.
  const int64_t records = rows * chunks, spare = MatrixUnit<Dot>::kRows;
  auto* inputs =
      static_cast<Inputs<Dot>*>(scratch(Scratch::kShared, (records + spare) * sizeof(Inputs<Dot>)));
  if (has.matrix_unit) std::fill_n(inputs + records, spare, Inputs<Dot>{});
  team.for_each(row_tasks.size(), [&](int64_t i) {
    const auto [first, count] = row_tasks[i];
    for (int r = 0; r < count; ++r) {
      prepare_row<Dot>(layout, Codes::kOffset, Codes::kGain, x + (first + r) * layout.inputs,
                       inputs + first * chunks + r, count);
    }
  });
  team.for_each(tasks.size(), [&](int64_t i) {
    const auto [product, begin, end] = tasks[i];
    Panels<Codes>(layout, products[product], tilings[product], inputs, begin, end).multiply();
  });
}

template <class Bytes>
void multiply_integers(const Team& team, const Layout& layout, const float* x,
                       const std::vector<Product>& products, Extensions has) {
  if constexpr (kHasWideByteDot || (kByteRows > 0 && std::is_same_v<Bytes, Int4>)) {
    if (layout.rounding == Type::kInt8) return multiply<Bytes>(team, layout, x, products, has);
  }
  multiply<std::conditional_t<kHasWideByteDot, Split<Bytes>, Wide<Bytes>>>(team, layout, x, products, has);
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

inline void matmul(const Team& team, const Layout& layout, const float* x, std::vector<Product>& products,
                   Extensions has) {
  skip_padding(layout, x, products);
  switch (layout.codes) {
    case Type::kF32:
      return multiply<F32>(team, layout, x, products, has);
    case Type::kBF16:
      if (has.bf16_dot)
        return multiply<std::conditional_t<kHasBf16Dot, Bf16Pairs, Bf16>>(team, layout, x, products, has);
      return multiply<Bf16>(team, layout, x, products, has);
    case Type::kF16:
      return multiply<F16>(team, layout, x, products, has);
    case Type::kFP8:
      return multiply<Fp8>(team, layout, x, products, has);
    case Type::kInt8:
      return multiply_integers<Int8>(team, layout, x, products, has);
    case Type::kInt4:
      return multiply_integers<Int4>(team, layout, x, products, has);
    default:
      return multiply_integers<Fp4>(team, layout, x, products, has);
  }
}

}  // namespace kernels::LEVEL
