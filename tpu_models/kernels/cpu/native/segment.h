// Attention of some queries to one segment of a sequence's slots. Segments lie at fixed places and every sum
// runs in a fixed order, so a query's result depends neither on its batch nor on how its prompt was chunked.
#pragma once

#include <cmath>

#include "pages.h"

namespace kernels::LEVEL {

constexpr int kSegment = 128, kSegmentUnits = kSegment / kUnit, kUnitVectors = kUnit / kLanes;
constexpr int kQueryRows = std::min(kFloatRows, 6);  // Of a register tile.

// A softmax over some of the keys, in base two: its weights are 2^(score - peak).
struct Partial {
  float peak, weight;
};

// Queries of one sequence and one key head. Row r sees the slots from first[r] to before end[r].
struct Queries {
  static constexpr int kMost = 48;
  const float* q;  // [rows][dim], scaled
  int rows;
  float softcap;  // Zero for none.
  int64_t first[kMost], end[kMost];
};

// cap * tanh(score / cap), for a score that is in base two before and after.
INLINE Floats capped(Floats x, float cap) {
  const Floats decay = exp2_negative(max(x, -x) * (-2 / cap));
  const Floats size = (1 - decay) / (1 + decay) * (cap * kLog2E);
  return x < 0 ? -size : size;
}

template <Type kType>
class Segment {
 public:
  // `spare` has room for the values of a latent segment.
  Segment(const Pool& pool, const int32_t* table, int64_t head, int64_t index, const Queries& queries,
          uint8_t* spare)
      : pool_(pool), queries_(queries), base_(index * kSegment), stride_(pool.value_stride()) {
    const int64_t end = queries.end[queries.rows - 1];
    const int begin = local(queries.first[0]) / kUnit;
    for (int u = begin; u * kUnit < local(end); ++u) {
      const int64_t unit = base_ / kUnit + u, later = unit + kSegmentUnits;
      keys_[u] = pool.unit(table, head, unit);
      later_keys_[u] = later * kUnit < end ? pool.unit(table, head, later) : keys_[u];
      values_[u] = pool.latent ? transpose(keys_[u], spare + u * kUnit * stride_ * kSize)
                               : keys_[u] + pool.values_offset();
      filled_[u] = std::min<int64_t>(kUnit, pool.page_size - unit % pool.page_units() * kUnit);
    }
  }

  // Fills partials[rows] and sums[rows][value_stride]. A row that sees nothing here gets a weight of zero.
  void attend(Partial* partials, float* sums) {
    const int rows = queries_.rows, tiles = ceil_div(rows, kQueryRows);
    for (int t = 0; t < tiles; ++t) {
      const int row = rows * t / tiles;
      attend_rows<kQueryRows>(row, rows * (t + 1) / tiles - row, partials + row, sums + row * stride_);
    }
  }

 private:
  static constexpr int kSize = bits(kType) / 8;
  static constexpr float kHidden = -INFINITY;

  int local(int64_t slot) const { return std::clamp<int64_t>(slot - base_, 0, kSegment); }

  const uint8_t* transpose(const uint8_t* keys, uint8_t* values) const {
    const auto* from = reinterpret_cast<const Element<kType>*>(keys);
    auto* to = reinterpret_cast<Element<kType>*>(values);
    const int64_t stride = stride_, count = pool_.value_dim;
    for (int64_t d = 0; d < count; ++d) {
      for (int t = 0; t < kUnit; ++t) to[t * stride + d] = from[d * kUnit + t];
    }
    return values;
  }

  template <int kRows>
  void attend_rows(int row, int rows, Partial* partials, float* sums) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return attend_rows<kRows - 1>(row, rows, partials, sums);
    }
    const int begin = local(queries_.first[row]), end = local(queries_.end[row + kRows - 1]);
    if (begin >= end) return (void)std::fill_n(partials, kRows, Partial{kHidden, 0});

    constexpr int kWide = kRows <= 3 || kBytes == 64 ? 4 : 2;  // Vectors that fill the registers.
    const float* q = queries_.q + row * pool_.dim;
    int v = begin / kLanes;
    const int vectors = ceil_div(end, kLanes);
    for (; v + kWide <= vectors; v += kWide) score<kRows, kWide>(q, v);
    for (; v + 2 <= vectors; v += 2) score<kRows, 2>(q, v);
    if (v < vectors) score<kRows, 1>(q, v);

    for (int r = 0; r < kRows; ++r) partials[r] = soften(scores_[r], row + r, begin, end);

    int64_t d = 0;
    for (; d + kWide * kLanes <= stride_; d += kWide * kLanes) mix<kRows, kWide>(d, begin, end, sums);
    for (; d + 2 * kLanes <= stride_; d += 2 * kLanes) mix<kRows, 2>(d, begin, end, sums);
    if (d < stride_) mix<kRows, 1>(d, begin, end, sums);
  }

  // The scores of kVectors vectors of keys. Few rows wait for memory, so they fetch the values meanwhile.
  template <int kRows, int kVectors>
  void score(const float* q, int first) {
    const int64_t dim = pool_.dim, to_values = pool_.latent ? 0 : pool_.values_offset();
    const uint8_t* keys[kVectors];
    Floats sums[kRows][kVectors];
    FOR_ALL (int v = 0; v < kVectors; ++v) {
      keys[v] = keys_[(first + v) / kUnitVectors] + (first + v) % kUnitVectors * kLanes * kSize;
      FOR_ALL (int r = 0; r < kRows; ++r) sums[r][v] = Floats{};
    }
    FOR_PAIRS (int64_t d = 0; d < dim; ++d) {
      Floats k[kVectors];
      FOR_ALL (int v = 0; v < kVectors; ++v) {
        if (kRows < kQueryRows && v % kUnitVectors == 0)
          __builtin_prefetch(keys[v] + d * kUnit * kSize + to_values);
        k[v] = load_as<kType>(keys[v] + d * kUnit * kSize);
      }
      FOR_ALL (int r = 0; r < kRows; ++r) {
        const Floats x = splat(q[r * dim + d]);
        FOR_ALL (int v = 0; v < kVectors; ++v) sums[r][v] = fma(k[v], x, sums[r][v]);
      }
    }
    FOR_ALL (int v = 0; v < kVectors; ++v) {
      const Floats scale = kSize == 1 ? scales((first + v) * kLanes, 0) : splat(1.0f);
      FOR_ALL (int r = 0; r < kRows; ++r) store(scores_[r] + (first + v) * kLanes, sums[r][v] * scale);
    }
  }

  INLINE Floats scales(int slot, int of_values) const {
    return load<Floats>(keys_[slot / kUnit] + pool_.scales_offset() + (of_values * kUnit + slot % kUnit) * 4);
  }

  // Turns a row's scores into weights, which are zero wherever the row must not look.
  Partial soften(float* scores, int row, int begin, int end) const {
    begin = begin / kLanes * kLanes, end = round_up(end, kLanes);
    for (int s = begin; queries_.softcap && s < end; s += kLanes) {
      store(scores + s, capped(load<Floats>(scores + s), queries_.softcap));
    }
    std::fill(scores + begin, scores + local(queries_.first[row]), kHidden);
    std::fill(scores + std::max(begin, local(queries_.end[row])), scores + end, kHidden);
    if (pool_.page_size % kUnit) {
      for (int s = begin; s < end; ++s) scores[s] = s % kUnit < filled_[s / kUnit] ? scores[s] : kHidden;
    }
    Floats peaks = splat(-0x1p127f), total = {};
    for (int s = begin; s < end; s += kLanes) peaks = max(peaks, load<Floats>(scores + s));
    const float peak = max_lane<float>(peaks);
    for (int s = begin; s < end; s += kLanes) {
      Floats weights = exp2_negative(load<Floats>(scores + s) - peak);
      total += weights;
      if (kSize == 1) weights = weights == 0 ? weights : weights * scales(s, 1);
      store(scores + s, weights);
    }
    return {peak, sum_lanes<float>(total)};
  }

  // Weighs kVectors vectors of each value. Few rows fetch the next segment's keys meanwhile.
  template <int kRows, int kVectors>
  void mix(int64_t d, int begin, int end, float* out) const {
    const int64_t stride = stride_ * kSize;
    Floats sums[kRows][kVectors];
    FOR_ALL (int r = 0; r < kRows; ++r) {
      FOR_ALL (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
    }
    for (int u = begin / kUnit; u * kUnit < end; ++u) {
      const int from = std::max(0, begin - u * kUnit), to = std::min(filled_[u], end - u * kUnit);
      const uint8_t* values = values_[u] + from * stride + d * kSize;
      const uint8_t* ahead = later_keys_[u] + d * kUnit * kSize;
      for (int t = from; t < to; ++t, values += stride, ahead += kVectors * kLanes * kSize) {
        if (kRows < kQueryRows) {
          FOR_ALL (int b = 0; b < kVectors * kLanes * kSize; b += 64) __builtin_prefetch(ahead + b);
        }
        Floats x[kVectors];
        FOR_ALL (int v = 0; v < kVectors; ++v) x[v] = load_as<kType>(values + v * kLanes * kSize);
        FOR_ALL (int r = 0; r < kRows; ++r) {
          const Floats weight = splat(scores_[r][u * kUnit + t]);
          FOR_ALL (int v = 0; v < kVectors; ++v) sums[r][v] = fma(x[v], weight, sums[r][v]);
        }
      }
    }
    FOR_ALL (int r = 0; r < kRows; ++r) {
      FOR_ALL (int v = 0; v < kVectors; ++v) store(out + r * stride / kSize + d + v * kLanes, sums[r][v]);
    }
  }

  const Pool& pool_;
  const Queries& queries_;
  const int64_t base_, stride_;
  const uint8_t *keys_[kSegmentUnits], *values_[kSegmentUnits], *later_keys_[kSegmentUnits];
  int filled_[kSegmentUnits];
  alignas(64) float scores_[kQueryRows][kSegment];
};

}  // namespace kernels::LEVEL
