// How a row of floats becomes bytes: it is rotated, which spreads its outliers, and rounded with one scale.
#pragma once

#include "vector.h"

namespace {

constexpr int MOST_ROTATED = 256;

// Without random signs, the transform would gather a constant row into one channel.
constexpr struct Signs {
    float of[MOST_ROTATED] = {};
    constexpr Signs() {
        uint32_t state = 1;
        for (float& sign : of) sign = (state = state * 1664525 + 1013904223) >> 31 ? -1 : 1;
    }
} SIGNS;

// A row of `count` values, a multiple of 32, is rotated in blocks of this many.
constexpr int rotation_block(int count) { return min(count & -count, MOST_ROTATED); }

// A Walsh-Hadamard transform of each block. It lengthens a row by the block's square root.
template <bool SIGNED>
inline void hadamard(float* x, int count) {
    constexpr int VECTORS = 32 / LANES;
    for (int at = 0; at < count; at += 32) {
        Floats v[VECTORS];
        KV_UNROLL for (int i = 0; i < VECTORS; i++) {
            v[i] = widen(x + at + i * LANES);
            if (SIGNED) v[i] *= widen(SIGNS.of + at % MOST_ROTATED + i * LANES);
            KV_UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
                const Floats sign = (lane_numbers() & distance) != 0 ? splat(-1.f) : splat(1.f);
                v[i] = fma(v[i], sign, swapped(v[i], distance));
            }
        }
        KV_UNROLL for (int distance = 1; distance < VECTORS; distance *= 2) {
            KV_UNROLL for (int i = 0; i < VECTORS; i++) {
                if (i & distance) continue;
                const Floats a = v[i], b = v[i | distance];
                v[i] = a + b, v[i | distance] = a - b;
            }
        }
        KV_UNROLL for (int i = 0; i < VECTORS; i++) store(x + at + i * LANES, v[i]);
    }
    for (int distance = 32; distance < rotation_block(count); distance *= 2) {
        for (float* low = x; low < x + count; low += 2 * distance) {
            for (int at = 0; at < distance; at += LANES) {
                const Floats a = widen(low + at), b = widen(low + distance + at);
                store(low + at, a + b), store(low + distance + at, a - b);
            }
        }
    }
}

inline void rotate(float* x, int count) { hadamard<true>(x, count); }

// Undoes `rotate`, but for a factor of the rotation block.
inline void rotate_back(float* x, int count) {
    hadamard<false>(x, count);
    for (int at = 0; at < count; at += LANES)
        store(x + at, widen(x + at) * widen(SIGNS.of + at % MOST_ROTATED));
}

// The scale at which the largest of `count` values, a multiple of 32, is 127.
KV_INLINE float byte_scale(const float* x, int count) {
    Floats top = splat(1e-30f);
    for (int at = 0; at < count; at += 2 * LANES) {
        top = larger(top, larger(magnitude(widen(x + at)), magnitude(widen(x + at + LANES))));
    }
    return largest(top) / 127;
}

// Rounds x * factor to signed bytes, and returns sums of them, which `lane_sum` completes.
KV_INLINE Words to_bytes(const float* x, int count, float factor, uint8_t* to) {
    Words sums = {};
    for (int at = 0; at < count; at += LANES) {
        const Words bytes = rounded(widen(x + at) * factor);
        narrow(to + at, bytes), sums += bytes;
    }
    return sums;
}

}  // namespace
