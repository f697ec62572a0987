// AVX2 with FMA and F16C, and AVX-VNNI where the compiler is told to use it.
#pragma once

#include <immintrin.h>

#define KV_LANES 8
#include "types.h"

namespace {

KV_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
KV_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
KV_INLINE Floats widen(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
KV_INLINE void narrow(Half* to, Floats x) { store(to, _mm256_cvtps_ph(x, 0)); }
KV_INLINE void narrow(uint8_t* to, Words x) {
    const Words low = Words(_mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0C080400)));
    store(to, low[0]), store(to + 4, low[4]);
}

#ifdef KV_VNNI
constexpr int ACCUMULATORS = 12, STRIP = 2, CODE_BIAS = 0;

KV_INLINE Words dot(Words sums, Words codes, Words bytes) {
    // With the intrinsic, GCC copies the sums to another register and back.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(bytes));
    return sums;
}
KV_INLINE Words dot_small(Words sums, Words codes, Words bytes) { return dot(sums, codes, bytes); }
#else
constexpr int ACCUMULATORS = 8, STRIP = 2, CODE_BIAS = 128;

KV_INLINE Words dot_small(Words sums, Words codes, Words bytes) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(codes), __m256i(bytes));
    sums += Words(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    asm("" : "+x"(sums));  // Or the compiler regroups a run of these additions, and runs out of registers.
    return sums;
}
// A pair of products saturates at 16 bits, so each code's sign moves to the other factor.
KV_INLINE Words dot(Words sums, Words codes, Words bytes) {
    const __m256i centred = __m256i(codes ^ 0x80808080u);
    return dot_small(sums, Words(_mm256_abs_epi8(centred)), Words(_mm256_sign_epi8(__m256i(bytes), centred)));
}
#endif

}  // namespace
