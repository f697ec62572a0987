// The vector layer. KV_HEADER names a header in isa/, which gives:
//
// - fma, larger: a fused multiply-add, and `a > b ? a : b`.
// - widen, narrow: conversions from and to f16, and the store of each lane's low byte.
// - dot: adds to each lane its four products of (unsigned code - CODE_BIAS) and signed byte within ±127.
// - dot_small: the same without CODE_BIAS, for codes below 128.
// - ACCUMULATORS, STRIP: how many vectors of sums fit in the registers, and how many go side by side.
//
// What follows is built on those, and gives the same bits at any width. Each source is compiled once for each
// instruction set, so all of it has internal linkage, and no C++ header is included: the linker would be free
// to keep the AVX-512 copy of a shared template.
#pragma once

#include KV_HEADER

#define KV_UNROLL _Pragma("GCC unroll 16")
// A short loop over registers, which is unrolled.
#define KV_EACH(index, count) KV_UNROLL for (int index = 0; index < (count); index++)
#define KV_LAMBDA __attribute__((always_inline))

namespace {

constexpr float LOG2_E = 1.44269504f;
// Adding this rounds a small number to the nearest integer, and leaves that in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

constexpr int min(int a, int b) { return a < b ? a : b; }
constexpr int max(int a, int b) { return a > b ? a : b; }
constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }

KV_INLINE Floats splat(float x) { return x - Floats{}; }
KV_INLINE Words splat(uint32_t x) { return x + Words{}; }
KV_INLINE Floats widen(const float* from) { return load<Floats>(from); }
KV_INLINE void narrow(float* to, Floats x) { store(to, x); }
KV_INLINE Floats to_floats(Words x) { return __builtin_convertvector(Ints(x), Floats); }
KV_INLINE Words rounded(Floats x) { return Words(x + ROUNDER) - Words(splat(ROUNDER)); }
KV_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }
KV_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
KV_INLINE Floats clamp(Floats x, Floats low, Floats high) { return smaller(larger(x, low), high); }

KV_INLINE Ints lane_numbers() {
    Ints numbers = {};
    KV_EACH (i, LANES) numbers[i] = i;
    return numbers;
}

// These two stop at the end of a row that has `left` values to go. The missing lanes read as zeros.
KV_INLINE Floats load_some(const float* from, int left) {
    if (__builtin_expect(left >= LANES, 1)) return widen(from);
    float some[LANES] = {};
    if (left > 0) __builtin_memcpy(some, from, left * sizeof(float));
    return widen(some);
}
KV_INLINE void store_some(float* to, Floats x, int left) {
    if (__builtin_expect(left >= LANES, 1)) return store(to, x);
    float some[LANES];
    store(some, x);
    if (left > 0) __builtin_memcpy(to, some, left * sizeof(float));
}

// Exchanges each lane with the one whose number differs by the bit `distance`.
template <class V>
KV_INLINE V swapped(V x, int distance) {
#ifdef __clang__
    return __builtin_shufflevector(x, lane_numbers() ^ distance);
#else
    return __builtin_shuffle(x, lane_numbers() ^ distance);
#endif
}

KV_INLINE float largest(Floats x) {
    KV_UNROLL for (int distance = LANES / 2; distance; distance /= 2) x = larger(x, swapped(x, distance));
    return x[0];
}

template <class V>
KV_INLINE auto lane_sum(V x) {
    KV_UNROLL for (int distance = LANES / 2; distance; distance /= 2) x += swapped(x, distance);
    return +x[0];
}

// A floating-point sum in 16 interleaved series, so that its order does not depend on LANES.
struct Series {
    static constexpr int PARTS = 16 / LANES;
    Floats parts[PARTS] = {};

    KV_INLINE float sum() const {
        Series folded = *this;
        KV_UNROLL for (int half = PARTS / 2; half; half /= 2) {
            KV_EACH (i, half) folded.parts[i] += folded.parts[i + half];
        }
        return lane_sum(folded.parts[0]);
    }
};

// For x >= 0: x - floor(x), and y * 2^floor(x). AVX-512 has an instruction for each.
#ifndef KV_HAS_POWERS
KV_INLINE Floats fraction(Floats x) { return x - to_floats(Words(__builtin_convertvector(x, Ints))); }
KV_INLINE Floats times_power(Floats y, Floats x) {
    return Floats(Words(y) + (Words(__builtin_convertvector(x, Ints)) << 23));
}
#endif

// A function that takes an array changes it in place. It works on the vectors side by side, so that their
// latencies overlap.

// Within 3e-7 of 2^x for x <= 120, and exact for integers. It is 0 below -60, which keeps slow subnormal
// numbers out of later sums.
template <int COUNT>
KV_INLINE void exp2(Floats (&x)[COUNT]) {
    constexpr float taylor[] = {1, 0.693147181f, 0.240226507f, 0.0555041087f, 9.618129e-3f, 1.333356e-3f};
    Floats rests[COUNT], series[COUNT];
    KV_EACH (v, COUNT) rests[v] = x[v] - (x[v] + ROUNDER - ROUNDER), series[v] = splat(1.540353e-4f);
    KV_EACH (i, 6)
        KV_EACH (v, COUNT) series[v] = fma(series[v], rests[v], splat(taylor[5 - i]));
    KV_EACH (v, COUNT)
        x[v] = x[v] < -60.f ? Floats{} : Floats(Words(series[v]) + (Words(x[v] + ROUNDER) << 23));
}

enum Activation : int64_t { IDENTITY, SILU, GELU, SIGMOID };

template <int COUNT>
KV_INLINE void activate(Activation activation, Floats (&x)[COUNT]) {
    if (activation == IDENTITY) return;
    Floats gates[COUNT];
    KV_EACH (v, COUNT) gates[v] = x[v];
    if (activation == GELU) {  // GELU's x (1 + tanh(u)) / 2 equals x sigmoid(2u).
        KV_EACH (v, COUNT) gates[v] *= fma(x[v] * x[v], splat(0.0713548163f), splat(1.59576912f));
    }
    KV_EACH (v, COUNT) gates[v] = smaller(gates[v] * -LOG2_E, splat(60.f));
    exp2(gates);
    KV_EACH (v, COUNT) gates[v] = 1.f / (1.f + gates[v]);
    KV_EACH (v, COUNT) x[v] = activation == SIGMOID ? gates[v] : x[v] * gates[v];
}

KV_INLINE Floats exp2(Floats x) {
    Floats one[] = {x};
    return exp2(one), one[0];
}
KV_INLINE Floats activate(Activation activation, Floats x) {
    Floats one[] = {x};
    return activate(activation, one), one[0];
}
KV_INLINE Floats exp(Floats x) { return exp2(x * LOG2_E); }
KV_INLINE Floats sigmoid(Floats x) { return activate(SIGMOID, x); }

// What RMSNorm multiplies by.
inline float inverse_rms(const float* x, int count, float epsilon) {
    Series squares;
    for (int at = 0; at < count; at += 16) {
        KV_EACH (i, Series::PARTS) {
            const Floats value = load_some(x + at + i * LANES, count - at - i * LANES);
            squares.parts[i] = fma(value, value, squares.parts[i]);
        }
    }
    return 1 / __builtin_sqrtf(squares.sum() / float(count) + epsilon);
}

template <int N>
struct Constant {
    static constexpr int value = N;
};

// Calls body(Constant<value>), for a value from 1 to MOST.
template <int MOST, class Body>
KV_INLINE void with_constant(int value, Body body) {
    if constexpr (MOST > 1) {
        if (value < MOST) return with_constant<MOST - 1>(value, body);
    }
    body(Constant<MOST>{});
}

}  // namespace
