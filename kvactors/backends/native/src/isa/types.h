// Vectors of KV_LANES 32-bit lanes. The compiler supplies their arithmetic operators.
#pragma once

#include <cstdint>
#include <cstring>

namespace kvactors {

constexpr int LANES = KV_LANES;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));  // Packed integers, and sums that may wrap.
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));

enum class Half : uint16_t {};

template <class V>
inline V load(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class V>
inline void store(void* to, V value) {
    std::memcpy(to, &value, sizeof value);
}

}  // namespace kvactors
