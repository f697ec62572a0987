// AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#define KV_LANES 16
#include "types.h"

namespace kvactors {

constexpr int LINEAR_ROWS = 8, ATTENTION_ROWS = 8;
constexpr bool HAS_DOT4 = true, MULTIPLIES_SLOWLY = false;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// The masks are full. Without one, GCC 12 warns about its own header.
inline Floats widen(const Half* from) { return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from)); }
inline void narrow(Half* to, Floats x) {
    store(to, _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
}

using Sums = Words;
inline Sums starting_at(Words start) { return start; }
inline Words total(Sums sums) { return sums; }

inline Sums dot2(Sums sums, Words a, Words b) {
    return Sums(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
inline Sums dot4(Sums sums, Words codes, Words bytes) {
    return Sums(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(bytes)));
}

}  // namespace kvactors
