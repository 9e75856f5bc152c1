// Lets the AVX-512 kernels run on a CPU with AVX2, through SIMDe's versions of their intrinsics.
#pragma once

#define EMULATED_INTRINSICS
#define SIMDE_NO_INLINE

#include <immintrin.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/permutexvar.h>

#include <cstring>

#define __m512i simde__m512i
#define __m512bh simde__m512bh
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_dpbf16_ps simde_mm512_dpbf16_ps
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_permutexvar_epi8 simde_mm512_permutexvar_epi8

// Older versions of SIMDe lack the widening conversions. Each is that of AVX2 on both halves.
#define ON_HALVES(Result, convert, input)                                                 \
  [](auto whole) {                                                                        \
    __m128i halves[2] = {};                                                               \
    std::memcpy(&halves[0], &whole, sizeof whole / 2);                                    \
    std::memcpy(&halves[1], (char*)&whole + sizeof whole / 2, sizeof whole / 2);          \
    const decltype(convert(halves[0])) wide[] = {convert(halves[0]), convert(halves[1])}; \
    Result result;                                                                        \
    std::memcpy(&result, wide, sizeof result);                                            \
    return result;                                                                        \
  }(input)
#define _mm512_cvtepi8_epi32(x) ON_HALVES(simde__m512i, _mm256_cvtepi8_epi32, x)
#define _mm512_cvtepu8_epi32(x) ON_HALVES(simde__m512i, _mm256_cvtepu8_epi32, x)
#define _mm512_cvtepu16_epi32(x) ON_HALVES(simde__m512i, _mm256_cvtepu16_epi32, x)
#define _mm512_cvtph_ps(x) ON_HALVES(simde__m512, _mm256_cvtph_ps, x)
