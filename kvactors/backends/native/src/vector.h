// The vector layer. KV_ISA names a header in isa/, which gives:
//
// - fma, widen, narrow: a fused multiply-add, and conversions from and to f16.
// - dot2: adds the two int16 products in each lane to Sums, which starting_at() and total() convert.
// - dot4: the same for four products of uint8 and int8, if HAS_DOT4.
// - MULTIPLIES_SLOWLY: whether it pays to trade an integer multiplication for additions.
// - LINEAR_ROWS, ATTENTION_ROWS: how many rows of a tile fit in the registers.
//
// What follows is built on those, and gives the same bits at any width.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include KV_ISA

#define KV_UNROLL _Pragma("GCC unroll 16")
#define KV_KEEP_LOOP _Pragma("GCC unroll 1")

namespace kvactors {

inline Floats splat(float x) { return x - Floats{}; }
inline Words splat(uint32_t x) { return x + Words{}; }

inline Floats widen(const float* from) { return load<Floats>(from); }
inline void narrow(float* to, Floats x) { store(to, x); }
inline Floats to_floats(Words x) { return __builtin_convertvector(Ints(x), Floats); }

inline constexpr auto add = [](auto a, auto b) { return a + b; };
inline constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };

// Combines each lane of the first half with the same lane of the second, until one is left.
template <class V, class Combine>
inline auto fold(V x, Combine combine) {
    using Lane = std::decay_t<decltype(x[0])>;
    if constexpr (sizeof x == 16) {
        return combine(combine(x[0], x[2]), combine(x[1], x[3]));
    } else {
        typedef Lane Part __attribute__((vector_size(sizeof x / 2)));
        const char* bytes = reinterpret_cast<const char*>(&x);
        return fold(combine(load<Part>(bytes), load<Part>(bytes + sizeof(Part))), combine);
    }
}

// The same across several vectors, so the order depends on the number of lanes in all and not in each.
template <int COUNT, class V, class Combine>
inline auto fold(const V (&parts)[COUNT], Combine combine) {
    if constexpr (COUNT == 1) {
        return fold(parts[0], combine);
    } else {
        V halves[COUNT / 2];
        KV_UNROLL for (int i = 0; i < COUNT / 2; i++) halves[i] = combine(parts[i], parts[i + COUNT / 2]);
        return fold(halves, combine);
    }
}

// Adding this rounds a small number to the nearest integer, and leaves that in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

inline Words rounded(Floats x) { return Words(x + ROUNDER) - Words(splat(ROUNDER)); }

// Within 2e-7 of e^x for x <= 0, and 0 below -60, which keeps slow subnormal numbers out of later sums.
inline Floats exp(Floats x) {
    const Floats shifted = fma(x, splat(1.44269504f), splat(ROUNDER)), twos = shifted - ROUNDER;
    const Floats rest = fma(twos, splat(-0.69314718f), x);
    Floats series = splat(1.f / 720);
    KV_UNROLL for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
        series = fma(series, rest, splat(term));
    }
    const Floats power = Floats((Words(shifted) + 127) << 23);
    return x < -60.f ? Floats{} : series * power;
}

// What RMSNorm multiplies by. Squares are summed in 16 interleaved series.
inline float inverse_rms(const float* x, int count, float epsilon) {
    Floats sums[16 / LANES] = {};
    const auto take = [&](const float* sixteen) {
        KV_UNROLL for (int i = 0; i < 16 / LANES; i++) {
            const Floats value = widen(sixteen + i * LANES);
            sums[i] = fma(value, value, sums[i]);
        }
    };
    const int whole = count / 16 * 16;
    for (int at = 0; at < whole; at += 16) take(x + at);
    if (whole < count) {
        float tail[16] = {};
        std::copy(x + whole, x + count, tail);
        take(tail);
    }
    return 1 / std::sqrt(fold(sums, add) / float(count) + epsilon);
}

template <int N, class Body>
inline void with_constant(int value, Body body) {
    if constexpr (N > 1) {
        if (value < N) return with_constant<N - 1>(value, body);
    }
    body(std::integral_constant<int, N>{});
}

// Calls body(first row, rows as a compile-time constant) for tiles of at most MOST rows.
template <int MOST, class Body>
inline void for_each_tile(int rows, Body body) {
    for (int first = 0; first < rows;) {
        // The last two tiles share evenly, as a very short one would waste most of its loads.
        const int left = rows - first, size = left >= 2 * MOST ? MOST : left > MOST ? (left + 1) / 2 : left;
        with_constant<MOST>(size, [&](auto constant) { body(first, constant); });
        first += size;
    }
}

}  // namespace kvactors
