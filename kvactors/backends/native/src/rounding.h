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

// The butterflies of a Walsh-Hadamard transform across COUNT vectors.
template <int COUNT>
KV_INLINE void butterflies(Floats (&v)[COUNT]) {
    KV_UNROLL for (int distance = 1; distance < COUNT; distance *= 2) {
        KV_EACH (i, COUNT) {
            if (i & distance) continue;
            const Floats a = v[i], b = v[i | distance];
            v[i] = a + b, v[i | distance] = a - b;
        }
    }
}

// Transforms each run of SIZE values.
template <bool SIGNED, int SIZE>
KV_INLINE void transform_runs(float* x, int count) {
    constexpr int VECTORS = SIZE / LANES;
    for (int at = 0; at < count; at += SIZE) {
        Floats v[VECTORS];
        KV_EACH (i, VECTORS) {
            v[i] = widen(x + at + i * LANES);
            if (SIGNED) v[i] *= widen(SIGNS.of + at % MOST_ROTATED + i * LANES);
        }
        KV_UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
            const Floats sign = to_floats(Words((lane_numbers() & distance) != 0) | 1);
            KV_EACH (i, VECTORS) v[i] = fma(v[i], sign, swapped(v[i], distance));
        }
        butterflies(v);
        KV_EACH (i, VECTORS) store(x + at + i * LANES, v[i]);
    }
}

// Completes the transform of blocks of RUNS runs of 64 values.
template <int RUNS>
KV_INLINE void join_runs(float* x, int count) {
    for (float* block = x; block < x + count; block += 64 * RUNS) {
        for (int at = 0; at < 64; at += LANES) {
            Floats v[RUNS];
            KV_EACH (i, RUNS) v[i] = widen(block + 64 * i + at);
            butterflies(v);
            KV_EACH (i, RUNS) store(block + 64 * i + at, v[i]);
        }
    }
}

// A Walsh-Hadamard transform of each block. It lengthens a row by the block's square root.
template <bool SIGNED>
inline void hadamard(float* x, int count) {
    const int block = rotation_block(count);
    block == 32 ? transform_runs<SIGNED, 32>(x, count) : transform_runs<SIGNED, 64>(x, count);
    if (block == 128) join_runs<2>(x, count);
    if (block == 256) join_runs<4>(x, count);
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
