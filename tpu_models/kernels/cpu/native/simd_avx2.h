// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace kernels::LEVEL {

constexpr int kFloatRows = 6, kWordRows = 4, kByteRows = 4;  // Of a register tile.
constexpr bool kHasBf16Dot = false, kHasWideByteDot = false, kSignedWeights = false;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Words load_u8(const void* from) { return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
INLINE Ints load_i8(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }

// The broadcast comes free with the load, which leaves one shuffle.
INLINE Floats load_bf16(const void* from) {
  const Words spread = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), (__m256i)spread);
}

INLINE Floats from_f16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }

INLINE Words lookup(const uint8_t* table, Words indices) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)),
                                    (__m256i)(indices & 0x0F0F0F0F));
}

// Keeps the compiler from regrouping a chain of sums into a tree, which spills registers.
INLINE Ints in_order(__m256i sum) {
  asm("" : "+x"(sum));
  return (Ints)sum;
}

INLINE Ints dot_words(Ints sum, Words w, Words x) {
  return in_order(_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)x, (__m256i)w)));
}

// Unsigned weights times signed inputs. The sums have 16 bits, which suffice for a chunk of 4-bit weights.
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  return in_order(_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x)));
}
INLINE Ints byte_sums(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }

}  // namespace kernels::LEVEL
