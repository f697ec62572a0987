// Plain C++ for any processor. It is the reference: it spells out what every other header must compute.
#pragma once

#define KV_LANES 4
#include "types.h"

namespace {

constexpr int ACCUMULATORS = 2, STRIP = 1, CODE_BIAS = 0;

inline Floats fma(Floats a, Floats b, Floats c) {
    for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}

inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Takes finite numbers only. Multiplying by 2^112 mends the exponent, of subnormal numbers too.
inline Floats widen(const Half* from) {
    Words bits = {};
    for (int i = 0; i < LANES; i++) bits[i] = uint16_t(from[i]);
    return Floats((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;
}

// Rounds to the nearest even. `x` must lie within the range of f16.
inline void narrow(Half* to, Floats x) {
    const Words size = Words(x) & 0x7FFFFFFF;
    const Words subnormal = Words(Floats(size) + 0.5f) - 0x3F000000;
    const Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    const Words bits = (Words(x) >> 16 & 0x8000) | (Floats(size) < 0x1p-14f ? subnormal : normal);
    for (int i = 0; i < LANES; i++) to[i] = Half(bits[i]);
}

inline void narrow(uint8_t* to, Words x) {
    for (int i = 0; i < LANES; i++) to[i] = uint8_t(x[i]);
}

inline Words dot(Words sums, Words codes, Words bytes) {
    for (int at = 0; at < 32; at += 8) sums += (codes >> at & 255) * Words(Ints(bytes << (24 - at)) >> 24);
    return sums;
}
inline Words dot_small(Words sums, Words codes, Words bytes) { return dot(sums, codes, bytes); }

}  // namespace
