// Multiplies some panels by all of a product's rows, in the way that suits the CPU and the number of rows.
#pragma once

#include "staged.h"

#if defined(__AMX_INT8__)
#include "matrix_amx.h"
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include "matrix_arm.h"
#else
namespace kernels::LEVEL {
template <class Dot>
struct MatrixUnit {
  static constexpr int kRows = 0, kFewestRows = 0;
};
}  // namespace kernels::LEVEL
#endif

namespace kernels::LEVEL {

enum class Method {
  kDirect,    // tile.h decodes the weights for each tile of rows.
  kStaged,    // staged.h, where registers are few.
  kUnpacked,  // tile.h, on panels that are decoded once.
  kMatrix,    // A `MatrixUnit`.
};

// Rows are dealt evenly to the fewest tiles that hold them.
struct RowTiles {
  Method method;
  int64_t first, rows, count;

  int64_t start(int64_t tile) const { return first + rows * tile / count; }
  int size(int64_t tile) const { return start(tile + 1) - start(tile); }
};

template <class Codes>
RowTiles row_tiles(const Product& product, bool has_matrix_unit) {
  using Dot = typename Codes::Dot;
  using Unit = MatrixUnit<Dot>;
  const int64_t rows = product.rows;
  const auto by = [&](Method method, int height) {
    return RowTiles{method, product.first, rows, ceil_div(rows, height)};
  };
  if (Unit::kRows && has_matrix_unit && rows >= Unit::kFewestRows) return by(Method::kMatrix, Unit::kRows);
  if (Dot::kInteger && !kHasWideByteDot && rows >= 12) return by(Method::kStaged, kStagedRows);
  return by(Dot::kInteger && Codes::kCoded && rows > 4 * Dot::kRows ? Method::kUnpacked : Method::kDirect,
            Dot::kRows);
}

template <class Codes, int kRows = Codes::Dot::kRows>
void multiply_rows(int rows, const Layout& layout, const Tile& tile) {
  if (rows == kRows) return multiply_tile<Codes, kRows, 1>(layout, tile);
  if constexpr (kRows > 1) multiply_rows<Codes, kRows - 1>(rows, layout, tile);
}

// Few rows take several panels at once. A core reads memory faster in several streams, and one panel has too
// few sums to hide the latency of a float multiply-add.
template <class Dot>
constexpr int panels_at_once(int64_t rows) {
  if (kBytes == 64) return rows == 1 ? 4 : rows <= 3 ? 2 : 1;
  if (kBytes == 32 && rows == 1) return Dot::kInteger ? 2 : 4;
  return !Dot::kInteger && rows <= 2 ? 2 : 1;
}

// Returns how many of the panels it has taken.
template <class Codes, int kRows, int kPanels = panels_at_once<typename Codes::Dot>(kRows)>
int multiply_side_by_side(int64_t panels, const Layout& layout, const Tile& tile) {
  if constexpr (kPanels > 1) {
    if (panels < kPanels) return multiply_side_by_side<Codes, kRows, kPanels - 1>(panels, layout, tile);
  }
  multiply_tile<Codes, kRows, kPanels>(layout, tile);
  return kPanels;
}

template <class Codes>
class Panels {
 public:
  using Dot = typename Codes::Dot;

  Panels(const Layout& layout, const Product& product, const RowTiles& tiles, const Inputs<Dot>* inputs,
         int64_t begin, int64_t end)
      : layout_(layout),
        product_(product),
        tiles_(tiles),
        inputs_(inputs),
        begin_(begin),
        end_(end),
        packed_bytes_(layout.code_bytes(kPanel)),
        codes_(product.matrix.codes + begin * packed_bytes_),
        code_bytes_(packed_bytes_) {}

  void multiply() {
    if constexpr (MatrixUnit<Dot>::kRows > 0) {
      if (tiles_.method == Method::kMatrix) {
        using Unit = MatrixUnit<Dot>;
        const Unit unit;
        if constexpr (!Unit::kZipped && Codes::kCoded) {
          if (tiles_.count == 1) {
            return for_each_tile([&](int rows, const Tile& tile, int64_t panels_left) {
              return unit.template multiply<Codes>(rows, panels_left, layout_, tile);
            });
          }
        }
        if constexpr (Unit::kZipped || Codes::kCoded) unpack<Unit::kZipped>();
        return for_each_tile([&](int rows, const Tile& tile, int64_t panels_left) {
          return unit.multiply(rows, panels_left, layout_, tile);
        });
      }
    }
    if constexpr (Dot::kInteger && !kHasWideByteDot) {
      if (tiles_.method == Method::kStaged) {
        return for_each_tile([&](int rows, const Tile& tile, int64_t) {
          return multiply_staged<Codes>(rows, layout_, tile), 2;
        });
      }
    } else if constexpr (Dot::kInteger && Codes::kCoded) {
      if (tiles_.method == Method::kUnpacked) {
        unpack<false>();
        return for_each_tile([&](int rows, const Tile& tile, int64_t) {
          return multiply_rows<Format<Dot, 1>>(rows, layout_, tile), 1;
        });
      }
    }
    for_each_tile([&](int rows, const Tile& tile, int64_t panels_left) {
      if (rows == 1) return multiply_side_by_side<Codes, 1>(panels_left, layout_, tile);
      if (rows == 2) return multiply_side_by_side<Codes, 2>(panels_left, layout_, tile);
      if (rows == 3) return multiply_side_by_side<Codes, 3>(panels_left, layout_, tile);
      return multiply_rows<Codes>(rows, layout_, tile), 1;
    });
  }

 private:
  // `body(rows, tile, panels_left)` returns how many panels it has multiplied.
  template <class Body>
  void for_each_tile(const Body& body) const {
    const Matrix& matrix = product_.matrix;
    Tile tile;
    tile.chunks = layout_.chunks();
    tile.code_bytes = code_bytes_;
    tile.scale_bytes = layout_.scale_bytes(kPanel);
    tile.y_stride = matrix.outputs;
    // A tile that reads memory itself prefetches just ahead. Others each fetch their part of the next task's
    // weights.
    const bool streams = tiles_.count == 1 && !unpacked_;
    tile.ahead_step = ceil_div(packed_bytes_ / tile.chunks, tiles_.count);
    const int64_t distance = tiles_.method == Method::kMatrix        ? 2048
                             : panels_at_once<Dot>(tiles_.rows) == 1 ? 1536
                             : Dot::kInteger                         ? 1024
                                                                     : 16 * kBytes;
    const uint8_t* next = matrix.codes + end_ * packed_bytes_;
    for (int64_t t = 0; t < tiles_.count; ++t) {
      const int64_t row = tiles_.start(t);
      tile.x = inputs_ + row * tile.chunks;
      for (int64_t panel = begin_; panel < end_; next += packed_bytes_ / tiles_.count) {
        tile.codes = codes_ + (panel - begin_) * code_bytes_;
        tile.scales = matrix.scales + panel * tile.scale_bytes;
        tile.y = product_.y + row * matrix.outputs + panel * kPanel;
        tile.columns = matrix.outputs - panel * kPanel;
        tile.ahead = streams ? tile.codes + distance : next;
        panel += body(tiles_.size(t), tile, end_ - panel);
      }
    }
  }

  template <bool kZipped>
  void unpack() {
    const int64_t chunks = (end_ - begin_) * layout_.chunks();
    const bool halved = is_halved<Codes>(layout_);
    const uint8_t* line = codes_;
    code_bytes_ = layout_.chunks() * Dot::kSteps * 2 * kBytes;
    auto* to = static_cast<Words*>(scratch(Scratch::kPrivate, (end_ - begin_) * code_bytes_));
    codes_ = reinterpret_cast<const uint8_t*>(to);
    unpacked_ = true;
    for (int64_t chunk = 0; chunk < chunks; ++chunk, to += 2 * Dot::kSteps) {
      decode_chunk<Codes>(line, halved, to);
      if constexpr (kZipped) MatrixUnit<Dot>::zip(to);
    }
  }

  const Layout& layout_;
  const Product& product_;
  const RowTiles& tiles_;
  const Inputs<Dot>* inputs_;
  const int64_t begin_, end_, packed_bytes_;
  const uint8_t* codes_;
  int64_t code_bytes_;
  bool unpacked_ = false;
};

}  // namespace kernels::LEVEL
