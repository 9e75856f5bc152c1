// What the handlers ask of the kernels. The enums are in the order of their names in the Python binding.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "team.h"

namespace kernels {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

enum class Type { kF32, kBF16, kF16, kFP8, kInt8, kInt4, kFP4, kExponent, kNone };

constexpr int bits(Type type) {
  constexpr int kBits[] = {32, 16, 16, 8, 8, 4, 4, 8, 0};
  return kBits[static_cast<int>(type)];
}

// A matrix is cut into panels of two vectors of output columns, and a panel into chunks of 32 inputs.
// A chunk is made of lines, which hold one word of consecutive inputs for each column.
constexpr int kChunk = 32;

struct Layout {
  Type codes;
  Type scales;
  bool zero_points;  // They follow each group's scales, in the same type.
  int64_t inputs;
  int64_t block;         // Inputs in a chunk. Fewer than 32, and padded, if the groups demand it.
  int64_t group_chunks;  // Chunks that share a scale.
  Type rounding;         // Of the activations: kNone, kInt8 or kFP8.
  int64_t rounding_group;

  int64_t chunks() const { return ceil_div(inputs, block); }
  // NVFP4's groups fill half a chunk, and the padding's half is not stored.
  bool halved() const { return codes == Type::kFP4 && block <= kChunk / 2; }
  int64_t code_bytes(int columns) const {
    return chunks() * columns * (kChunk >> halved()) * bits(codes) / 8;
  }
  int64_t group_bytes(int columns) const { return (1 + zero_points) * columns * bits(scales) / 8; }
  int64_t scale_bytes(int columns) const { return ceil_div(chunks(), group_chunks) * group_bytes(columns); }
};

struct Matrix {
  const uint8_t* codes;
  const uint8_t* scales;
  int64_t outputs;
};

// y[first:first + rows] = x[first:first + rows] @ matrix
struct Product {
  Matrix matrix;
  int64_t first, rows;
  float* y;
};

// A page is made of units of 16 tokens of one head: keys [dim][16], values [16][value_stride] unless they are
// part of the keys, then 16 scales for each if the type has eight bits.
constexpr int kUnit = 16;

struct Pool {
  Type type;
  int64_t pages, page_size, heads, dim, value_dim;
  bool latent;
  uint8_t* data;

  int64_t page_units() const { return ceil_div(page_size, kUnit); }
  int64_t value_stride() const { return round_up(value_dim, kUnit); }
  int64_t values_offset() const { return kUnit * dim * bits(type) / 8; }
  int64_t scales_offset() const {
    return values_offset() + !latent * kUnit * value_stride() * bits(type) / 8;
  }
  int64_t unit_bytes() const { return round_up(scales_offset() + (bits(type) == 8) * 2 * kUnit * 4, 64); }

  // Slots count the places in a sequence's units, of which a page's last may be partly unused.
  int64_t slot(int64_t position) const {
    return position / page_size * page_units() * kUnit + position % page_size;
  }
  uint8_t* unit(const int32_t* table, int64_t head, int64_t index) const {
    const int64_t units = page_units();
    return data + ((table[index / units] * heads + head) * units + index % units) * unit_bytes();
  }
};

struct Reach {
  enum Kind { kFull, kSliding, kChunked } kind;
  int64_t size;

  int64_t first(int64_t position) const {
    if (kind == kSliding) return std::max<int64_t>(0, position - size + 1);
    return kind == kChunked ? position / size * size : 0;
  }
};

// The last `tokens` of `length` positions are the step's rows from `start` on.
struct Sequence {
  int64_t start, tokens, length;
  const int32_t* table;
};

struct Attention {
  const float *q, *k, *v, *sinks;
  float* out;
  int64_t heads;
  float scale;
  Reach reach;
  Pool pool;
  std::vector<Sequence> sequences;
  float softcap = 0;               // Zero for none.
  const int32_t* ahead = nullptr;  // For each row, how many later rows it sees.
};

// A sequence's rows in a recurrent layer. It goes on from state `source`, unless it is fresh.
struct Resumed {
  int64_t start, tokens;
  int32_t source;
  bool fresh;
};

// The gated delta rule. Each key head has a group of value heads, and channels for its query, key and values.
struct Delta {
  int64_t heads, group, key_dim, value_dim, taps;
  const float* x;        // [rows][heads][channels]
  const float* weights;  // [heads][taps][channels]
  const float* decays;   // [rows][heads][group]
  const float* shares;   // [rows][heads][group]
  const int32_t* keeps;  // For each row, where the state after it is stored; 0 for nowhere.
  float* history;        // [states][heads][taps - 1][channels]
  float* memory;         // [states][heads][group][key_dim][value_dim]
  float* out;            // [rows][heads][group][value_dim]
  std::vector<Resumed> sequences;

  int64_t channels() const { return 2 * key_dim + group * value_dim; }
};

enum class Op {
  kCopy,
  kSum,
  kLogistic,
  kTanh,
  kRsqrt,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMax,
  kMin,
  kSelect
};

constexpr int arity(Op op) { return op == Op::kSelect ? 3 : op >= Op::kAdd ? 2 : 1; }

// The numbers at [row][outer][inner], each axis with a stride. Without `data` they are temporaries of a row.
struct Operand {
  uint8_t* data;
  int64_t offset, row, outer, inner;
};

// A copy reads `source` and takes any strides. The others read float32 at an inner stride of 0 or 1.
// A sum is over the inner axis.
struct Instruction {
  Op op;
  Type source;
  int64_t outer, inner;
  Operand result, operands[3];
};

// Arithmetic in which no row depends on another, such as a norm, RoPE or an activation.
struct Rowwise {
  int64_t rows, temporaries;
  std::vector<Instruction> instructions;
};

// The kernels, as compiled for one instruction set.
struct Level {
  int panel;  // Columns.
  void (*matmul)(const Team&, const Layout&, const float* x, std::vector<Product>&);
  void (*row)(const Layout&, const Matrix&, int64_t output, float* row);
  void (*attend)(const Team&, const Attention&);
  void (*delta)(const Team&, const Delta&);
  void (*rowwise)(const Team&, const Rowwise&);
};

}  // namespace kernels
