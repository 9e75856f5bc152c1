// AVX-512 with BW, DQ, VL, VBMI and VNNI. `dot_bf16` also needs BF16.
#pragma once

#ifndef EMULATED_INTRINSICS
#include <immintrin.h>
#endif

namespace kernels::LEVEL {

constexpr int kFloatRows = 8, kWordRows = 4, kByteRows = 6;  // Of a register tile.
constexpr bool kHasBf16Dot = true, kHasWideByteDot = true, kSignedWeights = false;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Words load_u8(const void* from) { return (Words)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
INLINE Ints load_i8(const void* from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
INLINE Floats load_bf16(const void* from) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
}

INLINE Floats from_f16(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }

INLINE Words lookup(const uint8_t* table, Words indices) {
  return (Words)_mm512_permutexvar_epi8((__m512i)indices, _mm512_broadcast_i32x4(load<__m128i>(table)));
}

INLINE Floats dot_bf16(Floats sum, Words w, Words x) {
  return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x);
}

INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}
INLINE Ints byte_sums(Ints sum) { return sum; }

}  // namespace kernels::LEVEL
