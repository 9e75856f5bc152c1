// Conversions between float32 and narrower types. Rounding is to nearest, ties to even.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "simd.h"

namespace kernels::LEVEL {

// For magnitudes below 2^22.
INLINE Ints to_integer(Floats x) { return as<Ints>(x + 0x1.8p23f) - as<int32_t>(0x1.8p23f); }

// Magnitudes as integers, among which a NaN is the largest.
INLINE Ints magnitude(Floats x) { return as<Ints>(x) & 0x7FFFFFFF; }

INLINE Words to_bf16(Floats x) {
  const Words bits = as<Words>(x);
  return (x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

// The bits of a float with fewer exponent and mantissa bits. Magnitudes end at the code `largest`.
template <int kExponent, int kMantissa>
INLINE Words to_small_float(Floats x, uint32_t largest) {
  constexpr int kDropped = 23 - kMantissa, kRebias = 128 - (1 << (kExponent - 1));
  constexpr uint32_t kAligner = (kRebias + kDropped + 1) << 23;  // Its last bit is worth one subnormal.
  const Words bits = as<Words>(magnitude(x));
  const Words tiny = as<Words>(as<Floats>(bits) + as<float>(kAligner)) - kAligner;
  const Words normal =
      (bits - (kRebias << 23) + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const Words code = bits < (kRebias + 1) << 23 ? tiny : normal;
  return (code < largest ? code : splat(largest)) | as<Words>(x) >> 31 << (kExponent + kMantissa);
}

INLINE Words to_f16(Floats x) { return x == x ? to_small_float<5, 10>(x, 0x7C00) : splat(0x7E00u); }
INLINE Words to_fp8(Floats x) { return to_small_float<4, 3>(x, 0x7E); }

// An e4m3 number in the high byte of a short becomes a float16 that is 256 times smaller.
constexpr float kFp8Gain = 256;
template <int N>
INLINE Vector<uint16_t, N> fp8_to_f16(Vector<uint16_t, N> shorts) {
  return as<Vector<uint16_t, N>>(as<Vector<int16_t, N>>(shorts) >> 1) & 0xBF80;
}
INLINE Floats from_fp8(Halves codes) { return from_f16(fp8_to_f16<kLanes>(codes << 8)); }

template <Type kType>
using Element =
    std::conditional_t<bits(kType) == 32, uint32_t, std::conditional_t<bits(kType) == 16, uint16_t, uint8_t>>;

// A vector of stored numbers. Those of kFP8 are too small by kFp8Gain.
template <Type kType>
INLINE Floats load_as(const uint8_t* from) {
  if constexpr (kType == Type::kF32) return load<Floats>(from);
  if constexpr (kType == Type::kBF16) return load_bf16(from);
  if constexpr (kType == Type::kF16) return from_f16(load<Halves>(from));
  if constexpr (kType == Type::kFP8) return from_fp8(convert<uint16_t>(load<Vector<uint8_t>>(from)));
  if constexpr (kType == Type::kInt8) return convert<float>(load_i8(from));
  if constexpr (kType == Type::kExponent) return as<Floats>(load_u8(from) << 23);
}

// Vector number `index` of an array of scales.
INLINE Floats load_scales(Type type, const uint8_t* from, int index) {
  if (type == Type::kBF16) return load_as<Type::kBF16>(from + index * kLanes * 2);
  if (type == Type::kF16) return load_as<Type::kF16>(from + index * kLanes * 2);
  if (type == Type::kF32) return load_as<Type::kF32>(from + index * kLanes * 4);
  return load_as<Type::kExponent>(from + index * kLanes);
}

// As many of `count` floats as fit a vector; zeros fill the rest.
INLINE Floats load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load<Floats>(from);
  float values[kLanes] = {};
  for (int i = 0; i < count; ++i) values[i] = from[i];
  return load<Floats>(values);
}

INLINE void store_some(float* to, Floats values, int64_t count) {
  if (count >= kLanes) return store(to, values);
  for (int i = 0; i < count; ++i) to[i] = values[i];
}

constexpr float kLog2E = 1.44269504f;

// For x <= 0. The polynomial errs by less than float32 rounds.
INLINE Floats exp2_negative(Floats x) {
  const Floats clamped = max(splat(-127.0f), x), shifted = clamped + 0x1.8p23f;
  const Floats fraction = clamped - (shifted - 0x1.8p23f);
  Floats power = splat(1.5403530e-4f);
  FOR_ALL (float c : {1.3398874e-3f, 9.6184374e-3f, 5.5503325e-2f, 0.24022648f, 0.69314720f, 1.0f}) {
    power = fma(power, fraction, splat(c));
  }
  return power * as<Floats>((as<Words>(shifted) + 127) << 23);
}

// The step that puts the largest of the magnitudes at `limit`.
INLINE float scale_of(Ints magnitudes, float limit) {
  const float scale = as<float>(max_lane<int32_t>(magnitudes)) * (1 / limit);
  return scale < 0x1p-126f ? 1 : scale;
}

INLINE float symmetric_scale(const float* x, int64_t count, float limit) {
  Ints most = {};
  for (int64_t i = 0; i < count; i += kLanes) most = max(most, magnitude(load_some(x + i, count - i)));
  return scale_of(most, limit);
}

}  // namespace kernels::LEVEL
