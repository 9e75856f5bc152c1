// Writes a step's keys and values to their pages.
#pragma once

#include "numbers.h"

namespace kernels::LEVEL {

// Stores `count` numbers `stride` elements apart, and returns what to multiply them by when they are loaded.
template <Type kType>
float encode(const float* x, int64_t count, Element<kType>* to, int64_t stride) {
  const float scale = bits(kType) == 8 ? symmetric_scale(x, count, kType == Type::kInt8 ? 127 : 448) : 1;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats values = load_some(x + i, count - i);
    Words codes = as<Words>(values);
    if (kType == Type::kBF16) codes = to_bf16(values);
    if (kType == Type::kF16) codes = to_f16(values);
    if (kType == Type::kFP8) codes = to_fp8(values / scale);
    if (kType == Type::kInt8) codes = as<Words>(to_integer(values / scale));
    const auto narrow = convert<Element<kType>>(codes);
    if (stride == 1 && count - i >= kLanes) {
      store(to + i, narrow);
      continue;
    }
    for (int lane = 0; lane < std::min<int64_t>(kLanes, count - i); ++lane)
      to[(i + lane) * stride] = narrow[lane];
  }
  return kType == Type::kFP8 ? scale * kFp8Gain : scale;
}

template <Type kType>
void write_token(const Attention& step, const Sequence& sequence, int64_t token) {
  const Pool& pool = step.pool;
  const int64_t slot = pool.slot(sequence.length - sequence.tokens + token), place = slot % kUnit;
  // A key has a number in every line of its unit. Stores would miss them one by one.
  for (int64_t head = 0; (token == 0 || place == 0) && head < pool.heads; ++head) {
    const uint8_t* unit = pool.unit(sequence.table, head, slot / kUnit);
    for (int64_t byte = 0; byte < pool.values_offset(); byte += 64) __builtin_prefetch(unit + byte, 1);
  }
  for (int64_t head = 0; head < pool.heads; ++head) {
    uint8_t* unit = pool.unit(sequence.table, head, slot / kUnit);
    auto* keys = reinterpret_cast<Element<kType>*>(unit);
    auto* values =
        reinterpret_cast<Element<kType>*>(unit + pool.values_offset()) + place * pool.value_stride();
    const int64_t from = ((sequence.start + token) * pool.heads + head) * pool.dim;
    const float key_scale = encode<kType>(step.k + from, pool.dim, keys + place, kUnit);
    const float value_scale = pool.latent ? key_scale : encode<kType>(step.v + from, pool.dim, values, 1);
    if (bits(kType) == 8) {
      float* scales = reinterpret_cast<float*>(unit + pool.scales_offset());
      scales[place] = key_scale;
      scales[kUnit + place] = value_scale;
    }
  }
}

template <Type kType>
void write_pages(const Team& team, const Attention& step) {
  std::vector<std::pair<const Sequence*, int64_t>> tasks;
  for (const Sequence& sequence : step.sequences) {
    for (int64_t token = 0; token < sequence.tokens; token += kUnit) tasks.emplace_back(&sequence, token);
  }
  team.for_each(tasks.size(), [&](int64_t i) {
    const auto [sequence, first] = tasks[i];
    const int64_t end = std::min(first + kUnit, sequence->tokens);
    for (int64_t token = first; token < end; ++token) write_token<kType>(step, *sequence, token);
  });
}

}  // namespace kernels::LEVEL
