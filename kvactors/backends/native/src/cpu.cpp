// Which instruction sets this processor and its operating system support.
#include "step.h"

#ifndef __x86_64__
const bool STREAMS_PAST_CACHES = false;
#endif

#if defined(__x86_64__)
#include <cpuid.h>

namespace {

struct Registers {
    unsigned a = 0, b = 0, c = 0, d = 0;
    Registers(unsigned leaf, unsigned part) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
};

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

}  // namespace

const bool STREAMS_PAST_CACHES = Registers(0, 0).b == signature_AMD_ebx;

// Returns their names, best first.
KV_EXPORT const char* kv_instruction_sets() {
    constexpr unsigned FMA = 1 << 12, OSXSAVE = 1 << 27, AVX = 1 << 28, F16C = 1 << 29, AVX2 = 1 << 5;
    constexpr unsigned AVX512_F_DQ_BW_VL = 0xC0030000, AVX512_VNNI = 1 << 11, AVX_VNNI = 1 << 4;
    constexpr unsigned SAVES_YMM = 0x06, SAVES_ZMM = 0xE6;
    const Registers basic(1, 0), extended(7, 0), more(7, 1);
    if (!has(basic.c, FMA | OSXSAVE | AVX | F16C) || !has(extended.b, AVX2)) return "plain";
    unsigned saved, high;
    asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    if (!has(saved, SAVES_YMM)) return "plain";
    const bool vnni = extended.a && has(more.a, AVX_VNNI);
    if (has(saved, SAVES_ZMM) && has(extended.b, AVX512_F_DQ_BW_VL) && has(extended.c, AVX512_VNNI)) {
        return vnni ? "avx512 avxvnni avx2 plain" : "avx512 avx2 plain";
    }
    return vnni ? "avxvnni avx2 plain" : "avx2 plain";
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

KV_EXPORT const char* kv_instruction_sets() {
    constexpr unsigned long DOT_PRODUCT = 1 << 20;
    return getauxval(AT_HWCAP) & DOT_PRODUCT ? "neondot neon plain" : "neon plain";
}
#elif defined(__aarch64__) && defined(__APPLE__)
KV_EXPORT const char* kv_instruction_sets() { return "neondot neon plain"; }
#elif defined(__aarch64__)
KV_EXPORT const char* kv_instruction_sets() { return "neon plain"; }
#else
KV_EXPORT const char* kv_instruction_sets() { return "plain"; }
#endif
