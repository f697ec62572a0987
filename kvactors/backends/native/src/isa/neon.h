// The NEON of every 64-bit ARM processor, with the dot product where the compiler is told to use it.
#pragma once

#include <arm_neon.h>

#define KV_LANES 4
#include "types.h"

namespace {

constexpr int ACCUMULATORS = 20, STRIP = 4, CODE_BIAS = 128;

KV_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
KV_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
KV_INLINE Floats widen(const Half* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
KV_INLINE void narrow(Half* to, Floats x) { store(to, vcvt_f16_f32(x)); }
KV_INLINE void narrow(uint8_t* to, Words x) {
    const uint16x4_t shorts = vmovn_u32(x);
    store(to, vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(shorts, shorts))), 0));
}

KV_INLINE Words dot_small(Words sums, Words codes, Words bytes) {
    const int8x16_t a = int8x16_t(codes), b = int8x16_t(bytes);
#ifdef __ARM_FEATURE_DOTPROD
    return Words(vdotq_s32(int32x4_t(sums), a, b));
#else
    // A pair of products fits in 16 bits, since no byte of `b` is -128.
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return Words(vpadalq_s16(int32x4_t(sums), pairs));
#endif
}
KV_INLINE Words dot(Words sums, Words codes, Words bytes) {
    return dot_small(sums, codes ^ 0x80808080u, bytes);
}

}  // namespace
