// Found before the compiler's own header, this lets the AVX-VNNI and AVX-512 paths run on a CPU that has only
// AVX2. SIMDe supplies the instructions that they add.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>

#include <cstring>

#define __AVXVNNI__ 1
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_dpwssd_epi32 simde_mm512_dpwssd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps

// SIMDe lacks the two f16 conversions. Each is the AVX2 instruction on both halves.
inline __m512 cvtph_ps_by_halves(__m256i x) {
    const __m256 halves[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(x)),
                             _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))};
    __m512 result;
    std::memcpy(&result, halves, sizeof result);
    return result;
}

template <int ROUNDING>
inline __m256i cvtps_ph_by_halves(__m512 x) {
    __m256 halves[2];
    std::memcpy(halves, &x, sizeof x);
    return _mm256_set_m128i(_mm256_cvtps_ph(halves[1], ROUNDING), _mm256_cvtps_ph(halves[0], ROUNDING));
}

#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtph_ps(full_mask, x) cvtph_ps_by_halves(x)
#define _mm512_maskz_cvtps_ph(full_mask, x, rounding) cvtps_ph_by_halves<rounding>(x)
