// Runs a list of instructions on each row in turn, so that what lies between them stays in the nearest cache.
#pragma once

#include <cmath>

#include "numbers.h"

namespace kernels::LEVEL {

INLINE Floats logistic(Floats x) {
  const Floats decay = exp2_negative(max(x, -x) * -kLog2E);
  return (x < 0 ? decay : splat(1.0f)) / (1 + decay);
}

// Near zero the quotient would cancel, and the series takes over.
INLINE Floats tanh(Floats x) {
  const Floats size = max(x, -x), square = x * x, decay = exp2_negative(size * (-2 * kLog2E));
  const Floats quotient = (1 - decay) / (1 + decay);
  Floats series = splat(62.0f / 2835);
  FOR_ALL (float c : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fma(series, square, splat(c));
  return size < 0.3f ? x * series : x < 0 ? -quotient : quotient;
}

// One row's part in an instruction.
class RowStep {
 public:
  RowStep(const Instruction& instruction, int64_t row, float* temporaries)
      : instruction_(instruction), row_(row), temporaries_(reinterpret_cast<uint8_t*>(temporaries)) {}

  void run() const {
    switch (instruction_.op) {
      case Op::kCopy:
        if (instruction_.source == Type::kBF16) return copy<Type::kBF16>();
        if (instruction_.source == Type::kF16) return copy<Type::kF16>();
        return instruction_.source == Type::kF32 ? copy<Type::kF32>() : copy<Type::kInt8>();
      case Op::kSum:
        return sum();
      case Op::kLogistic:
        return map<1>([](const Floats* x) { return logistic(x[0]); });
      case Op::kTanh:
        return map<1>([](const Floats* x) { return tanh(x[0]); });
      case Op::kRsqrt:
        return rsqrt();
      case Op::kAdd:
        return map<2>([](const Floats* x) { return x[0] + x[1]; });
      case Op::kSubtract:
        return map<2>([](const Floats* x) { return x[0] - x[1]; });
      case Op::kMultiply:
        return map<2>([](const Floats* x) { return x[0] * x[1]; });
      case Op::kDivide:
        return map<2>([](const Floats* x) { return x[0] / x[1]; });
      case Op::kMax:
        return map<2>([](const Floats* x) { return x[0] != x[0] ? x[0] : x[0] > x[1] ? x[0] : x[1]; });
      case Op::kMin:
        return map<2>([](const Floats* x) { return x[0] != x[0] ? x[0] : x[0] < x[1] ? x[0] : x[1]; });
      case Op::kSelect:
        return map<3>([](const Floats* x) { return x[0] != 0 ? x[2] : x[1]; });
    }
  }

 private:
  template <class T = float>
  INLINE T* at(const Operand& operand, int64_t outer) const {
    return reinterpret_cast<T*>(operand.data ? operand.data : temporaries_) + operand.offset +
           row_ * operand.row + outer * operand.outer;
  }

  template <int kArity, class Function>
  void map(const Function& function) const {
    const int64_t inner = instruction_.inner;
    for (int64_t outer = 0; outer < instruction_.outer; ++outer) {
      const float* from[kArity];
      int64_t steps[kArity];
      Floats repeated[kArity], x[kArity];
      FOR_ALL (int a = 0; a < kArity; ++a) {
        from[a] = at(instruction_.operands[a], outer);
        steps[a] = instruction_.operands[a].inner * kLanes;
        repeated[a] = splat(*from[a]);
        if (!steps[a]) from[a] = reinterpret_cast<const float*>(&repeated[a]);
      }
      float* to = at(instruction_.result, outer);
      int64_t left = inner;
      for (; left >= kLanes; left -= kLanes, to += kLanes) {
        FOR_ALL (int a = 0; a < kArity; ++a) x[a] = load<Floats>(from[a]), from[a] += steps[a];
        store(to, function(x));
      }
      if (!left) continue;
      FOR_ALL (int a = 0; a < kArity; ++a) x[a] = load_some(from[a], left);
      store_some(to, function(x), left);
    }
  }

  template <Type kType>
  void copy() const {
    using Number = Element<kType>;
    const int64_t inner = instruction_.inner, from_stride = instruction_.operands[0].inner,
                  to_stride = instruction_.result.inner;
    for (int64_t outer = 0; outer < instruction_.outer; ++outer) {
      const Number* from = at<Number>(instruction_.operands[0], outer);
      float* to = at(instruction_.result, outer);
      int64_t i = 0;
      for (; from_stride == 1 && to_stride == 1 && i + kLanes <= inner; i += kLanes) {
        store(to + i, load_as<kType>(reinterpret_cast<const uint8_t*>(from + i)));
      }
      for (; i < inner; i += kLanes) {
        const int count = std::min<int64_t>(kLanes, inner - i);
        Number gathered[kLanes] = {};
        for (int lane = 0; lane < count; ++lane) gathered[lane] = from[(i + lane) * from_stride];
        const Floats values = load_as<kType>(reinterpret_cast<const uint8_t*>(gathered));
        for (int lane = 0; lane < count; ++lane) to[(i + lane) * to_stride] = values[lane];
      }
    }
  }

  // Four sums at once hide the latency of each. The operand's inner stride is one.
  void sum() const {
    const int64_t inner = instruction_.inner;
    for (int64_t outer = 0; outer < instruction_.outer; ++outer) {
      const float* from = at(instruction_.operands[0], outer);
      Floats sums[4] = {};
      int64_t i = 0;
      for (; i + 4 * kLanes <= inner; i += 4 * kLanes) {
        FOR_ALL (int v = 0; v < 4; ++v) sums[v] += load<Floats>(from + i + v * kLanes);
      }
      for (; i < inner; i += kLanes) sums[0] += load_some(from + i, inner - i);
      *at(instruction_.result, outer) = sum_lanes<float>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
  }

  // A norm takes one root for a whole row or head, so there is no need for vectors.
  void rsqrt() const {
    const Operand& operand = instruction_.operands[0];
    for (int64_t outer = 0; outer < instruction_.outer; ++outer) {
      const float* from = at(operand, outer);
      float* to = at(instruction_.result, outer);
      for (int64_t i = 0; i < instruction_.inner; ++i) to[i] = 1 / std::sqrt(from[i * operand.inner]);
    }
  }

  const Instruction& instruction_;
  const int64_t row_;
  uint8_t* const temporaries_;
};

inline void rowwise(const Team& team, const Rowwise& step) {
  constexpr int64_t kRowsInTask = 4;
  team.for_each(ceil_div(step.rows, kRowsInTask), [&](int64_t task) {
    auto* temporaries = static_cast<float*>(scratch(Scratch::kPrivate, step.temporaries * sizeof(float)));
    for (int64_t row = task * kRowsInTask; row < std::min(step.rows, (task + 1) * kRowsInTask); ++row) {
      for (const Instruction& instruction : step.instructions) RowStep(instruction, row, temporaries).run();
    }
  });
}

}  // namespace kernels::LEVEL
