// The NEON of every 64-bit ARM processor.
#pragma once

#include <arm_neon.h>

#define KV_LANES 4
#include "types.h"

namespace kvactors {

constexpr int LINEAR_ROWS = 4, ATTENTION_ROWS = 3;
constexpr bool HAS_DOT4 = false, MULTIPLIES_SLOWLY = false;

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats widen(const Half* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
inline void narrow(Half* to, Floats x) { store(to, vcvt_f16_f32(x)); }

// NEON has no pairwise multiply-add, so the two products of a lane stay apart until the end.
struct Sums {
    int32x4_t low, high;
};
inline Sums starting_at(Words start) {
    return {vzip1q_s32(int32x4_t(start), int32x4_t{}), vzip2q_s32(int32x4_t(start), int32x4_t{})};
}
inline Words total(Sums sums) { return Words(vpaddq_s32(sums.low, sums.high)); }

inline Sums dot2(Sums sums, Words a, Words b) {
    return {vmlal_s16(sums.low, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b))),
            vmlal_high_s16(sums.high, int16x8_t(a), int16x8_t(b))};
}
Sums dot4(Sums, Words, Words);

}  // namespace kvactors
