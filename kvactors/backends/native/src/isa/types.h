// Vectors of KV_LANES 32-bit lanes. The compiler supplies their arithmetic operators.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define KV_INLINE inline __attribute__((always_inline))

namespace {

constexpr int LANES = KV_LANES;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));  // Four bytes a lane, or sums that may wrap.
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));

enum class Half : uint16_t {};

template <class V>
KV_INLINE V load(const void* from) {
    V value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class V>
KV_INLINE void store(void* to, V value) {
    __builtin_memcpy(to, &value, sizeof value);
}

}  // namespace
