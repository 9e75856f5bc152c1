// Ragged paged attention: shares blocks of queries among threads, and merges the softmaxes of their segments.
#pragma once

#include "segment.h"

namespace kernels::LEVEL {

constexpr int64_t kMostSplitFloats = 16 << 20;

// Some of the queries that share a key head, counted by token and then by query head.
struct Block {
  const Sequence* sequence;
  int64_t head, first;
  int rows;
  int64_t first_segment, end_segment;
};

// The softmaxes of a block's rows, with their weighted sums of values.
struct Softmaxes {
  Partial* partials;
  float* sums;

  static int64_t floats(int rows, int64_t stride) { return rows * stride + round_up(2 * rows, 16); }
  Softmaxes(float* memory, int rows, int64_t stride)
      : partials(reinterpret_cast<Partial*>(memory + rows * stride)), sums(memory) {}
};

template <Type kType>
class Attender {
 public:
  explicit Attender(const Attention& step)
      : step_(step), pool_(step.pool), group_(step.heads / pool_.heads), stride_(pool_.value_stride()) {}

  void run(const Team& team) const {
    write_pages<kType>(team, step_);
    const std::vector<Block> blocks = cut();
    int64_t floats = 0;
    for (const Block& block : blocks) floats += parts_floats(block);
    const bool few = static_cast<int64_t>(blocks.size()) < 4 * team.threads();
    if (few && floats <= kMostSplitFloats) return run_split(team, blocks);
    team.for_each(blocks.size(), [&](int64_t i) {
      const Block& block = blocks[i];
      const Workspace space = workspace();
      const Queries queries = gather(block, space.q);
      finish(block, space.total, [&](int64_t index) {
        attend(block, queries, index, space.part, space.spare);
        return space.part;
      });
    });
  }

 private:
  struct Workspace {
    float *q, *total, *part;
    uint8_t* spare;
  };

  int64_t parts_floats(const Block& block) const {
    return (block.end_segment - block.first_segment) * Softmaxes::floats(block.rows, stride_);
  }

  // With too few blocks to keep the threads busy, each run of segments is a task and the merging comes after.
  void run_split(const Team& team, const std::vector<Block>& blocks) const {
    constexpr int kRun = 2;
    std::vector<std::pair<int64_t, int64_t>> tasks;
    std::vector<int64_t> offsets = {0};
    for (size_t b = 0; b < blocks.size(); ++b) {
      const Block& block = blocks[b];
      for (int64_t s = block.first_segment; s < block.end_segment; s += kRun) tasks.emplace_back(b, s);
      offsets.push_back(offsets.back() + parts_floats(block));
    }
    float* parts = static_cast<float*>(scratch(Scratch::kShared, offsets.back() * sizeof(float)));
    const auto part = [&](int64_t b, int64_t s) {
      return parts + offsets[b] + (s - blocks[b].first_segment) * Softmaxes::floats(blocks[b].rows, stride_);
    };
    team.for_each(tasks.size(), [&](int64_t i) {
      const auto [b, first] = tasks[i];
      const Workspace space = workspace();
      const Queries queries = gather(blocks[b], space.q);
      for (int64_t s = first; s < std::min(first + kRun, blocks[b].end_segment); ++s) {
        attend(blocks[b], queries, s, part(b, s), space.spare);
      }
    });
    team.for_each(blocks.size(), [&](int64_t b) {
      finish(blocks[b], workspace().total, [&](int64_t s) { return part(b, s); });
    });
  }

  std::vector<Block> cut() const {
    std::vector<Block> blocks;
    for (const Sequence& sequence : step_.sequences) {
      const int64_t rows = sequence.tokens * group_, count = ceil_div(rows, Queries::kMost);
      for (int64_t head = 0; head < pool_.heads; ++head) {
        for (int64_t i = count - 1; i >= 0; --i) {  // The longest first, for an even finish.
          const int64_t first = i * Queries::kMost, end = std::min(rows, first + Queries::kMost);
          blocks.push_back({&sequence, head, first, static_cast<int>(end - first),
                            pool_.slot(step_.reach.first(position(sequence, first))) / kSegment,
                            pool_.slot(last_seen(sequence, end - 1)) / kSegment + 1});
        }
      }
    }
    return blocks;
  }

  int64_t position(const Sequence& sequence, int64_t row) const {
    return sequence.length - sequence.tokens + row / group_;
  }
  int64_t last_seen(const Sequence& sequence, int64_t row) const {
    return position(sequence, row) + (step_.ahead ? step_.ahead[sequence.start + row / group_] : 0);
  }
  int64_t query_head(const Block& block, int r) const {
    return block.head * group_ + (block.first + r) % group_;
  }
  int64_t query_index(const Block& block, int r) const {
    return (block.sequence->start + (block.first + r) / group_) * step_.heads + query_head(block, r);
  }

  Workspace workspace() const {
    const int64_t q = Queries::kMost * round_up(pool_.dim, 16),
                  sums = Softmaxes::floats(Queries::kMost, stride_);
    const int64_t spare = pool_.latent ? kSegment * stride_ : 0;
    float* memory = static_cast<float*>(scratch(Scratch::kPrivate, (q + 2 * sums + spare) * sizeof(float)));
    return {memory, memory + q, memory + q + sums, reinterpret_cast<uint8_t*>(memory + q + 2 * sums)};
  }

  Queries gather(const Block& block, float* q) const {
    const int64_t dim = pool_.dim;
    const float scale = step_.scale * kLog2E;
    Queries queries;
    queries.q = q;
    queries.rows = block.rows;
    queries.softcap = step_.softcap;
    for (int r = 0; r < block.rows; ++r) {
      const float* from = step_.q + query_index(block, r) * dim;
      for (int64_t d = 0; d < dim; d += kLanes) {
        store_some(q + r * dim + d, load_some(from + d, dim - d) * scale, dim - d);
      }
      const int64_t at = position(*block.sequence, block.first + r);
      queries.first[r] = pool_.slot(step_.reach.first(at));
      queries.end[r] = pool_.slot(last_seen(*block.sequence, block.first + r)) + 1;
    }
    return queries;
  }

  void attend(const Block& block, const Queries& queries, int64_t index, float* memory,
              uint8_t* spare) const {
    const Softmaxes part(memory, block.rows, stride_);
    Segment<kType>(pool_, block.sequence->table, block.head, index, queries, spare)
        .attend(part.partials, part.sums);
  }

  // Merges `segment(index)` for each of the block's segments in order, and writes the result.
  template <class Source>
  void finish(const Block& block, float* memory, const Source& segment) const {
    const Softmaxes total(memory, block.rows, stride_);
    std::fill_n(total.sums, block.rows * stride_, 0.0f);
    for (int r = 0; r < block.rows; ++r) {
      total.partials[r] =
          step_.sinks ? Partial{step_.sinks[query_head(block, r)] * kLog2E, 1} : Partial{-INFINITY, 0};
    }
    for (int64_t index = block.first_segment; index < block.end_segment; ++index) {
      merge(total, Softmaxes(segment(index), block.rows, stride_), block.rows);
    }
    const int64_t dim = pool_.value_dim;
    for (int r = 0; r < block.rows; ++r) {
      float* out = step_.out + query_index(block, r) * dim;
      const float share = 1 / total.partials[r].weight;
      for (int64_t d = 0; d < dim; d += kLanes) {
        store_some(out + d, load<Floats>(total.sums + r * stride_ + d) * share, dim - d);
      }
    }
  }

  void merge(const Softmaxes& total, const Softmaxes& part, int rows) const {
    for (int r = 0; r < rows; ++r) {
      const Partial old = total.partials[r], added = part.partials[r];
      if (added.weight == 0) continue;
      const float peak = std::max(old.peak, added.peak);
      const Floats a = exp2_negative(splat(old.peak - peak)), b = exp2_negative(splat(added.peak - peak));
      total.partials[r] = {peak, old.weight * a[0] + added.weight * b[0]};
      float *to = total.sums + r * stride_, *from = part.sums + r * stride_;
      for (int64_t d = 0, end = stride_; d < end; d += kLanes) {
        store(to + d, fma(load<Floats>(to + d), a, load<Floats>(from + d) * b));
      }
    }
  }

  const Attention& step_;
  const Pool& pool_;
  const int64_t group_, stride_;
};

inline void attend(const Team& team, const Attention& step) {
  switch (step.pool.type) {
    case Type::kF32:
      return Attender<Type::kF32>(step).run(team);
    case Type::kBF16:
      return Attender<Type::kBF16>(step).run(team);
    case Type::kF16:
      return Attender<Type::kF16>(step).run(team);
    case Type::kFP8:
      return Attender<Type::kFP8>(step).run(team);
    default:
      return Attender<Type::kInt8>(step).run(team);
  }
}

}  // namespace kernels::LEVEL
