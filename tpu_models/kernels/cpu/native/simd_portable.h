// Any CPU. The compiler maps these to what every CPU of its family has.
#pragma once

namespace kernels::LEVEL {

constexpr int kFloatRows = 4, kWordRows = 4, kByteRows = 0;  // Of a register tile.
constexpr bool kHasBf16Dot = false, kHasWideByteDot = false, kSignedWeights = false;

INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
  FOR_ALL (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

INLINE Words load_u8(const void* from) { return convert<uint32_t>(load<Vector<uint8_t>>(from)); }
INLINE Ints load_i8(const void* from) { return convert<int32_t>(load<Vector<int8_t>>(from)); }
INLINE Floats load_bf16(const void* from) { return as<Floats>(convert<uint32_t>(load<Halves>(from)) << 16); }

INLINE Floats from_f16(Halves halves) {
  const Ints bits = convert<int32_t>(halves), magnitude = bits & 0x7FFF;
  const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7C00) & (112 << 23));
  const Ints tiny = as<Ints>(convert<float>(magnitude) * 0x1p-24f);
  return as<Floats>(as<Words>(magnitude < 0x400 ? tiny : normal) | as<Words>(bits & 0x8000) << 16);
}

// Replaces each byte with the entry of the table that its low four bits name.
INLINE Words lookup(const uint8_t* table, Words indices) {
  auto bytes = as<Vector<uint8_t, kBytes>>(indices);
  for (int i = 0; i < kBytes; ++i) bytes[i] = table[bytes[i] & 15];
  return as<Words>(bytes);
}

// Adds the products of two pairs of int16 to each lane. The weights are not negative.
INLINE Ints dot_words(Ints sum, Words w, Words x) {
  return sum + as<Ints>(w & 0xFFFF) * (as<Ints>(x << 16) >> 16) + as<Ints>(w >> 16) * (as<Ints>(x) >> 16);
}

}  // namespace kernels::LEVEL
