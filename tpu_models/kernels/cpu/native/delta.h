// The gated delta rule, token by token. A strip of the state's columns stays in the nearest cache meanwhile.
#pragma once

#include <cmath>

#include "attention.h"

namespace kernels::LEVEL {

// One key head of one sequence.
class DeltaHead {
 public:
  DeltaHead(const Delta& step, const Resumed& sequence, int64_t head)
      : step_(step),
        sequence_(sequence),
        head_(head),
        channels_(step.channels()),
        stride_(round_up(channels_, kLanes) + kStrip) {
    const int64_t floats = step.key_dim * kStrip + (2 * step.taps - 1 + sequence.tokens) * stride_;
    strip_ = static_cast<float*>(scratch(Scratch::kPrivate, floats * sizeof(float)));
    taps_ = strip_ + step.key_dim * kStrip;
    rows_ = taps_ + step.taps * stride_;
  }

  void run() const {
    gather();
    for (int64_t t = 0; t < sequence_.tokens; ++t) convolve(t);
    for (int64_t member = 0; member < step_.group; ++member) {
      for (int64_t column = 0; column < step_.value_dim; column += kStrip) scan(member, column);
    }
  }

 private:
  static constexpr int kVectors = 4, kStrip = kVectors * kLanes;

  // Zeros follow the numbers, up to `padded`.
  static void copy(float* to, const float* from, int64_t count, int64_t padded) {
    if (count == kStrip) {
      std::memcpy(to, from, kStrip * sizeof(float));
    } else {
      std::copy_n(from, count, to);
    }
    std::fill(to + count, to + padded, 0.0f);
  }

  int64_t place(int64_t index) const { return index * step_.heads + head_; }
  float* history(int32_t state) const { return step_.history + place(state) * (step_.taps - 1) * channels_; }
  float* memory(int32_t state, int64_t member) const {
    return step_.memory + (place(state) * step_.group + member) * step_.key_dim * step_.value_dim;
  }

  // The rows are the convolution's earlier inputs, and then the step's.
  void gather() const {
    const int64_t earlier = step_.taps - 1;
    for (int64_t tap = 0; tap < step_.taps; ++tap) {
      copy(taps_ + tap * stride_, step_.weights + (head_ * step_.taps + tap) * channels_, channels_, stride_);
    }
    for (int64_t r = 0; r < earlier; ++r) {
      copy(rows_ + r * stride_, history(sequence_.source) + r * channels_, sequence_.fresh ? 0 : channels_,
           stride_);
    }
    for (int64_t t = 0; t < sequence_.tokens; ++t) {
      const int64_t row = sequence_.start + t;
      copy(rows_ + (earlier + t) * stride_, step_.x + place(row) * channels_, channels_, stride_);
      for (int64_t r = 0; step_.keeps[row] && r < earlier; ++r) {
        std::copy_n(rows_ + (t + 1 + r) * stride_, channels_, history(step_.keeps[row]) + r * channels_);
      }
    }
  }

  // Token t's query, key and values replace row t, which no later token reads.
  void convolve(int64_t t) const {
    float* row = rows_ + t * stride_;
    for (int64_t c = 0; c < channels_; c += kLanes) {
      Floats sum = {};
      for (int64_t tap = 0; tap < step_.taps; ++tap) {
        sum = fma(load<Floats>(taps_ + tap * stride_ + c), load<Floats>(row + tap * stride_ + c), sum);
      }
      const Floats small = exp2_negative(max(sum, -sum) * -1.4426950408889634f);
      store(row + c, sum * (sum < 0 ? small : splat(1.0f)) / (1 + small));
    }
    normalize(row, 1 / std::sqrt(static_cast<float>(step_.key_dim)));
    normalize(row + step_.key_dim, 1);
  }

  void normalize(float* x, float length) const {
    const int64_t size = step_.key_dim, whole = size / kLanes * kLanes;
    Floats squares = {};
    for (int64_t i = 0; i < whole; i += kLanes)
      squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
    float total = sum_lanes<float>(squares);
    for (int64_t i = whole; i < size; ++i) total += x[i] * x[i];
    const float scale = length / std::sqrt(total + 1e-6f);
    for (int64_t i = 0; i < whole; i += kLanes) store(x + i, load<Floats>(x + i) * scale);
    for (int64_t i = whole; i < size; ++i) x[i] *= scale;
  }

  void scan(int64_t member, int64_t column) const {
    const int64_t size = step_.key_dim, width = step_.value_dim;
    const int64_t columns = std::min<int64_t>(kStrip, width - column);
    float* const strip = strip_;
    const float* source = memory(sequence_.source, member) + column;
    for (int64_t i = 0; i < size; ++i) {
      copy(strip + i * kStrip, source + i * width, sequence_.fresh ? 0 : columns, kStrip);
    }
    for (int64_t t = 0; t < sequence_.tokens; ++t) {
      const int64_t row = sequence_.start + t, gate = place(row) * step_.group + member;
      const float *q = rows_ + t * stride_, *k = q + size, *v = k + size + member * width + column;
      const Floats decay = splat(step_.decays[gate]);
      Floats update[kVectors] = {}, result[kVectors] = {};
      for (int64_t i = 0; i < size; ++i) {
        FOR_ALL (int j = 0; j < kVectors; ++j) {
          update[j] = fma(splat(k[i]), load<Floats>(strip + i * kStrip + j * kLanes), update[j]);
        }
      }
      FOR_ALL (int j = 0; j < kVectors; ++j) {
        update[j] = (load<Floats>(v + j * kLanes) - decay * update[j]) * step_.shares[gate];
      }
      for (int64_t i = 0; i < size; ++i) {
        const Floats key = splat(k[i]), query = splat(q[i]);
        FOR_ALL (int j = 0; j < kVectors; ++j) {
          float* at = strip + i * kStrip + j * kLanes;
          const Floats value = fma(key, update[j], load<Floats>(at) * decay);
          store(at, value);
          result[j] = fma(query, value, result[j]);
        }
      }
      float out[kStrip];
      FOR_ALL (int j = 0; j < kVectors; ++j) store(out + j * kLanes, result[j]);
      copy(step_.out + gate * width + column, out, columns, columns);
      if (!step_.keeps[row]) continue;
      float* target = memory(step_.keeps[row], member) + column;
      for (int64_t i = 0; i < size; ++i) copy(target + i * width, strip + i * kStrip, columns, columns);
    }
  }

  const Delta& step_;
  const Resumed& sequence_;
  const int64_t head_, channels_, stride_;
  float *strip_, *taps_, *rows_;
};

inline void delta(const Team& team, const Delta& step) {
  // By head first, so that every thread has its share of a long sequence.
  const int64_t count = step.sequences.size();
  team.for_each(step.heads * count,
                [&](int64_t i) { DeltaHead(step, step.sequences[i % count], i / count).run(); });
}

}  // namespace kernels::LEVEL
