// AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#define KV_LANES 16
#include "types.h"

namespace {

constexpr int ACCUMULATORS = 24, STRIP = 4, CODE_BIAS = 0;

// The masks are full. Without one, GCC 12 warns about its own header.
KV_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KV_INLINE Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
KV_INLINE Floats widen(const Half* from) { return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from)); }
KV_INLINE void narrow(Half* to, Floats x) { store(to, _mm512_maskz_cvtps_ph(0xFFFF, x, 0)); }
KV_INLINE void narrow(uint8_t* to, Words x) { store(to, _mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(x))); }

#define KV_HAS_POWERS
KV_INLINE Floats fraction(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC); }
KV_INLINE Floats times_power(Floats y, Floats x) { return _mm512_maskz_scalef_ps(0xFFFF, y, x); }

KV_INLINE Words dot(Words sums, Words codes, Words bytes) {
    // With the intrinsic, GCC copies the sums to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(bytes));
    return sums;
}
KV_INLINE Words dot_small(Words sums, Words codes, Words bytes) { return dot(sums, codes, bytes); }

}  // namespace
