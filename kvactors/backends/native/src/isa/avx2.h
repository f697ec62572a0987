// AVX2 with FMA and F16C, and AVX-VNNI where the compiler is told to use it.
#pragma once

#include <immintrin.h>

#define KV_LANES 8
#include "types.h"

namespace kvactors {

constexpr int LINEAR_ROWS = 4, ATTENTION_ROWS = 3;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats widen(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
inline void narrow(Half* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

using Sums = Words;
inline Sums starting_at(Words start) { return start; }
inline Words total(Sums sums) { return sums; }

#ifdef __AVXVNNI__
constexpr bool HAS_DOT4 = true, MULTIPLIES_SLOWLY = false;

inline Sums dot2(Sums sums, Words a, Words b) {
    return Sums(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}
inline Sums dot4(Sums sums, Words codes, Words bytes) {
    return Sums(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(bytes)));
}
#else
constexpr bool HAS_DOT4 = false, MULTIPLIES_SLOWLY = true;

inline Sums dot2(Sums sums, Words a, Words b) {
    sums += Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
    asm("" : "+x"(sums));  // Or the compiler regroups a run of these additions, and runs out of registers.
    return sums;
}
Sums dot4(Sums, Words, Words);
#endif

}  // namespace kvactors
