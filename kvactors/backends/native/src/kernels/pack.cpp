// Rounding weights into a packed matrix, and reading rows back out of one.
#include "../formats.h"
#include "../step.h"

namespace {

// Fills a matrix from rows that are padded to whole panels. Its biases must be in place, and so must its
// factors: the weights get their inverse.
struct Pack {
    Matrix matrix;
    Rows weights;
    const float* mean;  // Of the inputs. The bias makes up for what rounding to 4 bits does to it.
};

// y = scale * the matrix's row for each token, plus y if `adds`.
struct Embed {
    Rows y;
    Matrix matrix;
    double scale;
    int64_t adds;
};

// Each `pack_panel` takes PANEL rows of `width` weights, and the inverse of each row's scale.
void pack_panel(Int8, const float* rows, int width, const float* inverses, const float*, uint8_t* panel) {
    for (int at = 0; at < width; at += BLOCK) {
        for (int row = 0; row < PANEL; row++) {
            uint8_t bytes[BLOCK], *to = panel + HEADER + at * PANEL + 4 * row;
            to_bytes(rows + row * width + at, BLOCK, inverses[row], bytes);
            KV_EACH (step, STEPS) {
                store(to + step * LINE, load<uint32_t>(bytes + 4 * step) ^ 0x80808080);
            }
        }
    }
}

// One input's weights for LANES outputs.
KV_INLINE Floats gather(const float* rows, int width, int column, int input) {
    Floats weights = {};
    KV_EACH (i, LANES) weights[i] = rows[(column + i) * width + input];
    return weights;
}

void pack_panel(Float16, const float* rows, int width, const float* inverses, const float*, uint8_t* panel) {
    for (int input = 0; input < width; input++) {
        for (int column = 0; column < PANEL; column += LANES) {
            narrow(reinterpret_cast<Half*>(panel + HEADER) + input * PANEL + column,
                   gather(rows, width, column, input) * widen(inverses + column));
        }
    }
}

KV_INLINE Floats nearest(Floats x) { return x + ROUNDER - ROUNDER; }

// The sixteen levels of a 4-bit block, in Int8 codes.
struct Grid {
    Floats stride, offset;

    KV_INLINE Floats level_of(Floats code) const {
        return nearest(clamp((code - offset) * (1.f / stride), Floats{}, splat(15.f)));
    }
    KV_INLINE Floats error(Floats code) const { return code - fma(level_of(code), stride, offset); }
};

// Clipping a block's extremes refines all its other weights, so a few grids are tried.
KV_INLINE Grid best_grid(const Floats (&codes)[BLOCK]) {
    Floats low = codes[0], high = low, least = splat(1e30f);
    for (Floats code : codes) low = smaller(low, code), high = larger(high, code);
    Grid best = {splat(1.f), Floats{}};
    for (int narrower = 0; narrower < 3; narrower++) {
        const Floats stride =
            clamp(nearest((high - low) / 15.f + (0.3f - float(narrower))), splat(1.f), splat(17.f));
        for (int shift = -2; shift <= 2; shift++) {
            const Floats offset = nearest((low + high) * 0.5f + stride * (0.2f * float(shift) - 7.5f));
            const Grid grid = {stride, clamp(offset, Floats{}, 255.f - 15.f * stride)};
            Floats squares = {};
            for (Floats code : codes) squares = fma(grid.error(code), grid.error(code), squares);
            const auto better = squares < least;
            best = {better ? grid.stride : best.stride, better ? grid.offset : best.offset};
            least = smaller(squares, least);
        }
    }
    return best;
}

void pack_panel(Int4, const float* rows, int width, const float* inverses, const float* mean,
                uint8_t* panel) {
    __builtin_memset(panel + HEADER, 0, width / Int4::SPAN * Int4::SPAN_BYTES);
    for (int column = 0; column < PANEL; column += LANES) {
        Floats drift = {};
        for (int at = 0; at < width; at += BLOCK) {
            Floats codes[BLOCK];
            for (int i = 0; i < BLOCK; i++) {
                codes[i] = fma(gather(rows, width, column, at + i), widen(inverses + column), splat(128.f));
            }
            const Grid grid = best_grid(codes);
            const int block = at / BLOCK % 2;
            uint8_t* span = panel + HEADER + at / Int4::SPAN * Int4::SPAN_BYTES + 4 * column;
            const auto put = [&](int line, Words bits) {
                store(span + line * LINE, line_at(span, line) | bits);
            };
            put(0, (rounded(grid.stride) | rounded(grid.offset) << 8) << 16 * block);
            for (int i = 0; i < BLOCK; i++) {
                put(1 + block * STEPS / 2 + i / 8, rounded(grid.level_of(codes[i]))
                                                       << (i % 4 * 8 + i / 4 % 2 * 4));
                drift = fma(grid.error(codes[i]), splat(mean[at + i]), drift);
            }
        }
        float* header = reinterpret_cast<float*>(panel) + column;
        store(header + PANEL, fma(drift, widen(header), widen(header + PANEL)));
    }
}

template <class F>
void pack(const Pack& op, Step& step) {
    const Layout<F> layout{op.matrix};
    if ((step.error = layout.misfit())) return;
    const int width = layout.width, inputs = int(op.matrix.inputs);
    float* mean = reinterpret_cast<float*>(step.scratch((1 + step.threads * PANEL) * width * sizeof(float)));
    if (!mean) return;
    const float* factors = layout.factors(0);
    for (int at = 0; at < width; at += LANES) {
        store(mean + at, load_some(op.mean + at, inputs - at) * widen(factors + at));
    }
    rotate(mean, width);
    step.each(layout.panels, op.matrix.bytes > 65536, [&](int item, int thread) {
        uint8_t* panel = layout.panel(0, item);
        float *rows = mean + (1 + thread * PANEL) * width, inverses[PANEL];
        for (int r = 0; r < PANEL; r++) {
            float* row = rows + r * width;
            for (int at = 0; at < width; at += LANES) {
                store(row + at,
                      load_some(op.weights[item * PANEL + r] + at, inputs - at) / widen(factors + at));
            }
            if (F::ROUNDING == BY_ROW) rotate(row, width);
            const float scale = byte_scale(row, width);
            inverses[r] = 1 / scale;
            store(panel + 4 * r, F::ROUNDING == BY_ROW ? scale / float(rotation_block(width)) : scale);
        }
        pack_panel(F(), rows, width, inverses, mean, panel);
    });
}

void run(const Pack& op, Step& step) {
    if (op.matrix.format == INT8) return pack<Int8>(op, step);
    if (op.matrix.format == INT4) return pack<Int4>(op, step);
    if (op.matrix.format == FLOAT16) return pack<Float16>(op, step);
    step.error = "weights cannot be rounded to this format";
}

// The weights of one block of one output, before the panel's scale.
template <class F>
KV_INLINE void unpack(const F& block, int lane, float* to) {
    if constexpr (F::ROUNDING == NOT_ROUNDED) {
        for (int i = 0; i < BLOCK; i++) to[i] = block.weights(i)[lane];
    } else {
        for (int step = 0; step < STEPS; step++) {
            float zero = 128, scale = 1, minimum = 0;
            if constexpr (F::ROUNDING == BY_BLOCK) {
                zero = F::ZERO, scale = block.scale(4 * step / F::GROUP)[lane];
                if (!F::ZERO) minimum = block.minimum()[lane];
            }
            const uint32_t codes = block.codes(step)[lane];
            KV_EACH (i, 4) *to++ = (float(codes >> 8 * i & 255) - zero) * scale + minimum;
        }
    }
}

template <class F>
void embed(const Embed& op, Step& step) {
    const Layout<F> layout{op.matrix};
    if ((step.error = layout.misfit())) return;
    for (int row = 0; row < step.rows; row++) {
        if (uint64_t(step.tokens[row].id) >= uint64_t(op.matrix.rows))
            step.error = "a token is outside the vocabulary";
    }
    const int width = layout.width, inputs = int(op.matrix.inputs);
    float* buffers = reinterpret_cast<float*>(step.scratch(step.threads * width * sizeof(float)));
    if (step.error) return;
    step.each(int(step.rows), step.rows > 2, [&](int row, int thread) {
        const int id = int(step.tokens[row].id), column = id % PANEL;
        const uint8_t* panel = layout.panel(0, id / PANEL);
        float *x = buffers + thread * width, *y = op.y[row];
        for (int at = 0; at < width; at += BLOCK) {
            unpack(layout.block(panel, at / BLOCK, column - column % LANES), column % LANES, x + at);
        }
        if (F::ROUNDING == BY_ROW) rotate_back(x, width);
        const float scale = load<float>(panel + 4 * column) * float(op.scale);
        for (int at = 0; at < inputs; at += LANES) {
            const Floats value = widen(x + at) * widen(layout.factors(0) + at) * scale;
            store_some(y + at, op.adds ? value + load_some(y + at, inputs - at) : value, inputs - at);
        }
    });
}

void run(const Embed& op, Step& step) {
    with_format(op.matrix.format, [&](auto format) { embed<decltype(format)>(op, step); });
}

}  // namespace

KV_KERNEL(Pack)
KV_KERNEL(Embed)
