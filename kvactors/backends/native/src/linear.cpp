// Activations are rounded to integers in groups. Within a group, products are summed as integers, which
// is exact in any order. The groups are then added as floats, first to last.
#include "kernels.h"
#include "parallel.h"
#include "vector.h"

namespace kvactors {
namespace {

constexpr int STEPS = GROUP / 4;
constexpr int STEP_BYTES = PANEL * 4;
constexpr int BAND = 64;  // Rows that pass over the matrix together. Their activations stay in the L2 cache.
constexpr int PREFETCH_BYTES = 4096;
constexpr int WINOGRAD_ROWS = 8;  // With fewer, preparing the block costs more than it saves.

// One row's activations for one group.
struct Quantized {
    // As bytes, words[0][s] has the four of step s. As int16, it has the first and third, and
    // words[1][s] the second and fourth.
    uint32_t words[2][STEPS];
    float scale;
    float negated_sum;         // For the zero points of 4-bit weights.
    uint32_t offset;           // Added to a sum, it cancels the zero point of 8-bit weights.
    uint32_t winograd_offset;  // This also cancels the products of words[0] and words[1].
};

using Outputs = float[PANEL];

// Asks for the weights that lie PREFETCH_BYTES past these. The hardware alone stops at each 4 KB page.
template <int BYTES>
inline void prefetch_past(const void* weights) {
    KV_UNROLL for (int at = 0; at < BYTES; at += 64) {
        __builtin_prefetch(static_cast<const char*>(weights) + at + PREFETCH_BYTES, 0, 2);
    }
}

bool uses_bytes(const Linear& op) { return HAS_DOT4 && op.activation_bits == 8; }

void quantize_group(const Linear& op, const float* values, float factor, Quantized& to) {
    // Magnitudes are compared as integers, so that a NaN wins and reaches the output.
    Ints magnitudes = Ints(splat(1e-30f));
    for (int at = 0; at < GROUP; at += LANES) {
        magnitudes = larger(magnitudes, load<Ints>(values + at) & 0x7FFFFFFF);
    }
    const int32_t bits = fold(magnitudes, larger);
    const float largest = load<float>(&bits), limit = float(op.activation_limit()), inverse = limit / largest;
    Words sum = {};
    Sums cross = {};
    for (int step = 0; step < STEPS; step += LANES) {
        Words q[4];
        KV_UNROLL for (int i = 0; i < 4; i++) {
            q[i] = rounded(widen(values + i * STEPS + step) * inverse);
            sum += q[i];
        }
        if (uses_bytes(op)) {
            store(to.words[0] + step, (q[0] & 255) | (q[1] & 255) << 8 | (q[2] & 255) << 16 | q[3] << 24);
            continue;
        }
        const Words even = (q[0] & 0xFFFF) | q[2] << 16, odd = (q[1] & 0xFFFF) | q[3] << 16;
        store(to.words[0] + step, even);
        store(to.words[1] + step, odd);
        if constexpr (MULTIPLIES_SLOWLY) cross = dot2(cross, even, odd);
    }
    to.scale = largest / limit * factor;
    const uint32_t row_sum = fold(sum, add);
    to.negated_sum = float(-int32_t(row_sum));
    to.offset = op.weight_bits == 8 ? -128 * row_sum : 0;
    to.winograd_offset = to.offset - fold(total(cross), add);
}

// `to` is [groups][rows].
void quantize_row(const Linear& op, int row, Quantized* to) {
    const float* x = op.x + size_t(row) * op.inputs;
    const float factor = op.gain ? inverse_rms(x, op.inputs, op.epsilon) : 1;
    for (int first = 0; first < op.inputs; first += GROUP, to += op.rows) {
        const int count = std::min(GROUP, op.inputs - first);
        const float* values = x + first;
        float copy[GROUP];
        if (op.gain || count < GROUP) {
            for (int i = 0; i < count; i++) copy[i] = op.gain ? values[i] * op.gain[first + i] : values[i];
            std::fill(copy + count, copy + GROUP, 0.f);
            values = copy;
        }
        quantize_group(op, values, factor, to[row]);
    }
}

// The codes of one step for LANES outputs, in the forms that Quantized::words are multiplied with.
template <int BITS>
struct Codes {
    static constexpr int STEPS_IN_WORD = 8 / BITS;
    static constexpr uint32_t MASK = (1 << BITS) - 1;
    Shorts packed;

    // `part` says which of the steps that share a word.
    Codes(const uint8_t* line, int column, int part)
        : packed(load<Shorts>(line + 4 * column) >> (4 * part)) {}
    Words bytes() const { return Words(packed) & MASK * 0x01010101; }
    Words even() const { return Words(packed) & MASK * 0x00010001; }
    Words odd() const { return BITS == 8 ? Words(packed >> 8) : Words(packed >> 8) & MASK * 0x00010001; }
};

// Adds one group's sums of products to the row's outputs.
template <int BITS>
inline void accumulate(Words sums, const uint8_t* block, int column, const Quantized& row, Outputs& out) {
    Floats value = to_floats(sums), scale = splat(row.scale);
    if constexpr (BITS == 4) {
        const Half* scales = reinterpret_cast<const Half*>(block + GROUP * PANEL / 2) + column;
        value = fma(widen(scales + PANEL), splat(row.negated_sum), value);
        scale *= widen(scales);
    }
    store(out + column, fma(value, scale, widen(out + column)));
}

// Multiplies ROWS rows by one block.
template <int BITS, bool BYTES, int ROWS>
void multiply_tile(const uint8_t* block, const Quantized* rows, Outputs* out) {
    constexpr int VECTORS = ROWS == 1 ? std::min(4, PANEL / LANES) : 2, PARTS = Codes<BITS>::STEPS_IN_WORD;
    KV_KEEP_LOOP for (int column = 0; column < PANEL; column += VECTORS * LANES) {
        Sums sums[ROWS][VECTORS];
        KV_UNROLL for (int r = 0; r < ROWS; r++) {
            KV_UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = starting_at(splat(rows[r].offset));
        }
        const uint8_t* line = block;
        KV_KEEP_LOOP for (int step = 0; step < STEPS; step += PARTS, line += STEP_BYTES) {
            prefetch_past<4 * VECTORS * LANES>(line + 4 * column);
            KV_UNROLL for (int part = 0; part < PARTS; part++) {
                KV_UNROLL for (int half = 0; half < (BYTES ? 1 : 2); half++) {
                    Words weights[VECTORS];
                    KV_UNROLL for (int v = 0; v < VECTORS; v++) {
                        const Codes<BITS> codes(line, column + v * LANES, part);
                        weights[v] = BYTES ? codes.bytes() : half ? codes.odd() : codes.even();
                    }
                    KV_UNROLL for (int r = 0; r < ROWS; r++) {
                        const Words word = splat(rows[r].words[half][step + part]);
                        KV_UNROLL for (int v = 0; v < VECTORS; v++) {
                            if constexpr (BYTES) {
                                sums[r][v] = dot4(sums[r][v], weights[v], word);
                            } else {
                                sums[r][v] = dot2(sums[r][v], weights[v], word);
                            }
                        }
                    }
                }
            }
        }
        KV_UNROLL for (int r = 0; r < ROWS; r++) {
            KV_UNROLL for (int v = 0; v < VECTORS; v++) {
                accumulate<BITS>(total(sums[r][v]), block, column + v * LANES, rows[r], out[r]);
            }
        }
    }
}

// Multiplies many rows by one block with half the multiplications, by Winograd's identity:
//   w0 a0 + w1 a1 = (w0 + a1) (w1 + a0) - w0 w1 - a0 a1.
// The last two terms are worked out once for the block and once for the row. In integers it is exact.
template <int BITS>
void multiply_winograd(const uint8_t* block, const Quantized* rows, int count, Outputs* out) {
    constexpr int VECTORS = PANEL / LANES, PARTS = Codes<BITS>::STEPS_IN_WORD;
    Shorts weights[STEPS][VECTORS][2];
    Sums cross[VECTORS] = {};
    const uint8_t* line = block;
    KV_KEEP_LOOP for (int step = 0; step < STEPS; step += PARTS, line += STEP_BYTES) {
        prefetch_past<STEP_BYTES>(line);
        KV_UNROLL for (int part = 0; part < PARTS; part++) {
            KV_UNROLL for (int v = 0; v < VECTORS; v++) {
                const Codes<BITS> codes(line, v * LANES, part);
                weights[step + part][v][0] = Shorts(codes.even());
                weights[step + part][v][1] = Shorts(codes.odd());
                cross[v] = dot2(cross[v], codes.even(), codes.odd());
            }
        }
    }
    for (int r = 0; r < count; r++) {
        Sums sums[VECTORS];
        KV_UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = starting_at(-total(cross[v]));
        KV_KEEP_LOOP for (int step = 0; step < STEPS; step++) {
            const auto a0 = Shorts(splat(rows[r].words[0][step])), a1 = Shorts(splat(rows[r].words[1][step]));
            KV_UNROLL for (int v = 0; v < VECTORS; v++) {
                sums[v] = dot2(sums[v], Words(weights[step][v][0] + a1), Words(weights[step][v][1] + a0));
            }
        }
        KV_UNROLL for (int v = 0; v < VECTORS; v++) {
            accumulate<BITS>(total(sums[v]) + rows[r].winograd_offset, block, v * LANES, rows[r], out[r]);
        }
    }
}

template <int BITS, bool BYTES>
void multiply_panel(const Linear& op, const uint8_t* panel, const Quantized* rows, int count, Outputs* out) {
    prefetch_past<Linear::HEADER_BYTES>(panel);
    const uint8_t* block = panel + Linear::HEADER_BYTES;
    for (int left = op.groups(); left; left--, block += Linear::block_bytes(BITS), rows += op.rows) {
        if constexpr (BITS == 4) prefetch_past<2 * PANEL * sizeof(Half)>(block + GROUP * PANEL / 2);
        if constexpr (MULTIPLIES_SLOWLY) {
            if (count >= WINOGRAD_ROWS) {
                multiply_winograd<BITS>(block, rows, count, out);
                continue;
            }
        }
        for_each_tile<LINEAR_ROWS>(count, [&](int first, auto size) {
            multiply_tile<BITS, BYTES, size>(block, rows + first, out + first);
        });
    }
}

// x sigmoid(z), where z has the sign of x.
inline Floats times_sigmoid(Floats x, Floats z) {
    const Floats small = exp(Floats(Words(z) | 0x80000000));
    return (x < 0.f ? x * small : x) / (small + 1.f);
}

// Scales one row of one panel, and applies what follows the product.
void finish(const Linear& op, int panel, int row, Outputs& out) {
    const float* scales = reinterpret_cast<const float*>(op.matrix + panel * op.panel_bytes());
    for (int at = 0; at < PANEL; at += LANES) {
        store(out + at, fma(widen(out + at), widen(scales + at), widen(scales + PANEL + at)));
    }
    for (int at = 0; op.gated && at < PANEL / 2; at += LANES) {
        const Floats x = widen(out + at);
        const Floats z = op.gelu ? x * fma(x * x, splat(GELU_CUBIC), splat(GELU_LINEAR)) : x;
        store(out + at, times_sigmoid(x, z) * widen(out + PANEL / 2 + at));
    }
    const int first = panel * op.panel_outputs(), count = std::min(op.panel_outputs(), op.outputs - first);
    const size_t start = size_t(row) * op.outputs + first;
    int at = 0;
    for (; at + LANES <= count; at += LANES) {
        store(op.y + start + at,
              op.residual ? widen(out + at) + widen(op.residual + start + at) : widen(out + at));
    }
    for (; at < count; at++) op.y[start + at] = op.residual ? out[at] + op.residual[start + at] : out[at];
}

// All but the norm after the product.
void multiply_rows(const Linear& op, Threads threads) {
    thread_local Scratch<Quantized> scratch;
    Quantized* activations = scratch.reserve(size_t(op.groups()) * op.rows);
    for_each(threads, op.rows, ceil_div(48, op.groups()),
             [&](int row) { quantize_row(op, row, activations); });

    auto multiply = op.weight_bits == 8 ? multiply_panel<8, false> : multiply_panel<4, false>;
    if (uses_bytes(op))
        multiply = op.weight_bits == 8 ? multiply_panel<8, HAS_DOT4> : multiply_panel<4, HAS_DOT4>;
    const int panels = op.panels(), bands = ceil_div(op.rows, BAND), height = ceil_div(op.rows, bands);
    for_each(threads, bands * panels, 2, [&](int item) {
        const int panel = item % panels, first = item / panels * height;
        const int count = std::min(height, op.rows - first);
        alignas(64) Outputs out[BAND];
        std::memset(out, 0, count * sizeof(Outputs));
        multiply(op, op.matrix + panel * op.panel_bytes(), activations + first, count, out);
        for (int row = 0; row < count; row++) finish(op, panel, first + row, out[row]);
    });
}

void normalize_and_add(const Linear& op, int row) {
    const size_t start = size_t(row) * op.outputs;
    float* __restrict y = op.y + start;
    const float factor = inverse_rms(y, op.outputs, op.post_epsilon);
    for (int i = 0; i < op.outputs; i++) y[i] = y[i] * factor * op.post_gain[i];
    if (!op.residual) return;
    for (int i = 0; i < op.outputs; i++) y[i] += op.residual[start + i];
}

}  // namespace

void run(const Linear& op, Threads threads) {
    if (op.rows == 0) return;
    if (!op.post_gain) return multiply_rows(op, threads);
    // The norm needs a whole row, which several threads write, and the residual has to wait for it.
    Linear product = op;
    product.residual = nullptr;
    multiply_rows(product, threads);
    for_each(threads, op.rows, 16, [&](int row) { normalize_and_add(op, row); });
}

}  // namespace kvactors
