// The formats of packed matrices. formats.py has the same table.
//
// A matrix is one f32 factor for each input, and then a panel for every PANEL outputs. A panel has an f32
// scale for each output, an f32 bias for each, and a span for every SPAN inputs. Within a span everything is
// stored in *lines*, which have one 32-bit word for each output. A line of codes holds one *step* of four
// inputs as bytes. With fewer than 8 bits, steps 2n and 2n + 1 are the low and the high halves of the same
// bytes. Eight steps make a *block*. In a gated matrix, the first half of a panel is gates and the second the
// values that they gate.
#pragma once

#include "rounding.h"

namespace {

constexpr int PANEL = 32, BLOCK = 32, STEPS = BLOCK / 4;
constexpr int LINE = 4 * PANEL, HEADER = 2 * LINE;

// How the inputs of a format are rounded.
enum Rounding { BY_ROW, BY_BLOCK, NOT_ROUNDED };

// A format's constructor takes a span, a block within it, and the first of LANES outputs. A format that
// is slow to decode names another as `Unpacked`, which a panel is turned into when many rows will read it.
KV_INLINE Words line_at(const uint8_t* lines, int line) { return load<Words>(lines + line * LINE); }
KV_INLINE Words nibbles(const uint8_t* lines, int step) {
    return line_at(lines, step / 2) >> step % 2 * 4 & 0x0F0F0F0F;
}

// A rotated weight is code - 128.
struct Int8 {
    static constexpr Rounding ROUNDING = BY_ROW;
    static constexpr int SPAN = BLOCK, SPAN_BYTES = STEPS * LINE, ROWS = ACCUMULATORS / 2;
    using Unpacked = Int8;
    const uint8_t* lines;

    KV_INLINE Int8() {}
    KV_INLINE Int8(const uint8_t* span, int, int column) : lines(span + 4 * column) {}
    KV_INLINE Words codes(int step) const { return line_at(lines, step); }
};

// Each block of an output has a whole-number stride and offset, and nibble * stride + offset is an Int8 code.
// So a row is still one integer sum. A span's first line has the strides and offsets of its two blocks.
struct Int4 {
    static constexpr Rounding ROUNDING = BY_ROW;
    static constexpr int SPAN = 2 * BLOCK, SPAN_BYTES = (1 + STEPS) * LINE, ROWS = ACCUMULATORS * 5 / 12;
    using Unpacked = Int8;
    const uint8_t* lines;
    Words strides, offsets;

    KV_INLINE Int4() {}
    KV_INLINE Int4(const uint8_t* span, int block, int column)
        : lines(span + 4 * column + (1 + block * STEPS / 2) * LINE) {
        const Words both = line_at(span + 4 * column, 0) >> 16 * block & 0xFFFF, twice = both | both << 16;
        strides = twice & 0x00FF00FF, offsets = (twice ^ strides) | (twice ^ strides) >> 8;
    }
    KV_INLINE Words codes(int step) const {
        return Words(Shorts(nibbles(lines, step)) * Shorts(strides)) + offsets;
    }
};

// PANEL f16 weights for each input, for matrices that do not survive rounding.
struct Float16 {
    static constexpr Rounding ROUNDING = NOT_ROUNDED;
    static constexpr int SPAN = BLOCK, SPAN_BYTES = BLOCK * PANEL * 2, ROWS = ACCUMULATORS / 3;
    using Unpacked = Float16;
    const Half* halves;

    KV_INLINE Float16() {}
    KV_INLINE Float16(const uint8_t* span, int, int column)
        : halves(reinterpret_cast<const Half*>(span) + column) {}
    KV_INLINE Floats weights(int input) const { return widen(halves + input * PANEL); }
};

// A block of a `Grouped` format as bytes, then two lines of floats: the scale, and the next or the minimum.
template <int GROUP_, int ZERO_>
struct GroupedBytes : Int8 {
    static constexpr Rounding ROUNDING = BY_BLOCK;
    static constexpr int BITS = 7, GROUP = GROUP_, ZERO = ZERO_, SPAN_BYTES = (STEPS + 2) * LINE;

    using Unpacked = GroupedBytes;
    using Int8::Int8;
    KV_INLINE Floats scale(int group) const { return Floats(line_at(lines, STEPS + group)); }
    KV_INLINE Floats minimum() const { return scale(1); }
};

template <bool FIRST, class A, class B>
struct Either {
    using Type = A;
};
template <class A, class B>
struct Either<false, A, B> {
    using Type = B;
};

// GGUF's formats, rearranged but with their values unchanged: a weight is (code - ZERO) * scale + minimum,
// and a GROUP of inputs shares the last two. A span has PANEL f16 scales, and PANEL f16 minimums if ZERO is
// 0. If it is longer than a block, four lines follow with two signed bytes for each block, which multiply
// those: one for each group, or one for the scale and one for the minimum. Then each block has its codes.
// Bits above the fourth of codes with 5 or 6 bits follow the nibbles, with the steps side by side in each
// byte.
template <int BITS_, int SPAN_, int GROUP_, int ZERO_>
struct Grouped {
    static constexpr Rounding ROUNDING = BY_BLOCK;
    static constexpr int BITS = BITS_, SPAN = SPAN_, GROUP = GROUP_, ZERO = ZERO_, ROWS = ACCUMULATORS / 4;
    static constexpr int FACTORS_AT = ZERO ? LINE / 2 : LINE,
                         CODES_AT = FACTORS_AT + (SPAN > BLOCK ? 4 * LINE : 0);
    static constexpr int SPAN_BYTES = CODES_AT + SPAN / BLOCK * BITS * LINE;
    using Unpacked = typename Either<SPAN == BLOCK, Grouped, GroupedBytes<GROUP, ZERO>>::Type;
    const uint8_t *lines, *factors;
    const Half* halves;
    int shift;

    KV_INLINE Grouped() {}
    KV_INLINE Grouped(const uint8_t* span, int block, int column)
        : lines(span + 4 * column + CODES_AT + block * BITS * LINE),
          factors(span + 4 * column + FACTORS_AT + block / 2 * LINE),
          halves(reinterpret_cast<const Half*>(span) + column),
          shift(24 - block % 2 * 16) {}

    KV_INLINE Words codes(int step) const {
        if (BITS == 8) return line_at(lines, step);
        if (BITS == 4) return nibbles(lines, step);
        const int at = step * (BITS - 4), bit = at % 8;
        const Words line = line_at(lines, 4 + at / 8), high = bit < 4 ? line << (4 - bit) : line >> (bit - 4);
        return nibbles(lines, step) | (high & (BITS == 5 ? 0x10101010 : 0x30303030));
    }
    KV_INLINE Floats scaled(Floats x, int byte) const {
        return SPAN == BLOCK ? x
                             : x * to_floats(Words(Ints(line_at(factors, 0) << (shift - 8 * byte)) >> 24));
    }
    KV_INLINE Floats scale(int group) const { return scaled(widen(halves), group); }
    KV_INLINE Floats minimum() const { return scaled(widen(halves + PANEL), 1); }
};

enum Format : int64_t { INT4, INT8, FLOAT16, Q4_0, Q4_1, Q8_0, Q4_K, Q5_K, Q6_K };

template <class Body>
KV_INLINE void with_format(Format format, Body body) {
    switch (format) {
        case INT8:
            return body(Int8());
        case INT4:
            return body(Int4());
        case FLOAT16:
            return body(Float16());
        case Q4_0:
            return body(Grouped<4, 32, 32, 8>());
        case Q4_1:
            return body(Grouped<4, 32, 32, 0>());
        case Q8_0:
            return body(Grouped<8, 32, 32, 128>());
        case Q4_K:
            return body(Grouped<4, 256, 32, 0>());
        case Q5_K:
            return body(Grouped<5, 256, 32, 0>());
        case Q6_K:
            return body(Grouped<6, 256, 16, 32>());
    }
}

// One matrix, or one for each expert, back to back.
struct Matrix {
    uint8_t* data;
    int64_t bytes;
    Format format;
    int64_t inputs, rows, experts;
};

template <class F>
struct Layout {
    const Matrix& matrix;
    // The inputs, padded with zeros. Rotation needs longer blocks than a span.
    const int width = round_up(int(matrix.inputs), F::ROUNDING == BY_ROW ? 64 : F::SPAN);
    const int panels = ceil_div(int(matrix.rows), PANEL);
    const size_t panel_bytes = HEADER + size_t(width / F::SPAN) * F::SPAN_BYTES;
    const size_t expert_bytes = width * sizeof(float) + panels * panel_bytes;

    const char* misfit() const {
        return size_t(matrix.bytes) == matrix.experts * expert_bytes ? nullptr
                                                                     : "a matrix has the wrong size";
    }
    float* factors(int expert) const { return reinterpret_cast<float*>(matrix.data + expert * expert_bytes); }
    uint8_t* panel(int expert, int index) const {
        return reinterpret_cast<uint8_t*>(factors(expert) + width) + index * panel_bytes;
    }
    static KV_INLINE F block(const uint8_t* panel, unsigned index, int column) {
        constexpr unsigned BLOCKS = F::SPAN / BLOCK;
        return F(panel + HEADER + size_t(index / BLOCKS) * F::SPAN_BYTES, index % BLOCKS, column);
    }
};

}  // namespace
