// Matrix products. The rows are rounded in tiles, and then each thread takes whole panels of the matrix.
#include "../formats.h"
#include "../step.h"

namespace {

// y = x W + bias, with an optional RMSNorm before it, and then an optional gate.
struct Linear {
    Rows x, y;
    Matrix matrix;
    int64_t outputs;
    const float* gain;  // Of the norm, or null.
    double epsilon;
    Activation gate;  // Unless this is IDENTITY, the matrix is gated.
    int64_t adds;     // Whether the result is added to y.
    // With experts, y has `chosen` rows for each token, and `choices` has the expert of each. Every `repeats`
    // rows of y share a row of x.
    const int32_t* choices;
    int64_t chosen, repeats;
};

// One block of a rounded row. A tile stores its rows' blocks as [blocks][rows].
template <Rounding>
struct Input {
    uint8_t bytes[BLOCK];
};
template <>
struct Input<BY_BLOCK> {
    uint8_t bytes[BLOCK];
    uint32_t starts[2];  // For each group, what cancels the codes' zero point.
    float scale, sum;
};
template <>
struct Input<NOT_ROUNDED> {
    float values[BLOCK];
};

// A row of y, in the order of the experts.
struct Row {
    int index;
    float scale;
    uint32_t start;
};

struct Tile {
    int first, rows, expert;
};

using Results = float[PANEL];

// Asks for a few lines of the weights that come next at each block, so that memory and arithmetic overlap.
struct Prefetcher {
    const uint8_t* next;
    int bytes;

    KV_INLINE void advance() {
        for (int at = 0; at < bytes; at += 64) __builtin_prefetch(next + at, 0, 2);
        next += bytes;
    }
};

KV_INLINE Words four_bytes(const uint8_t* bytes, int step) { return splat(load<uint32_t>(bytes + 4 * step)); }

template <class F>
void round_row(float* x, int width, Row& row, Input<F::ROUNDING>* to, int stride) {
    row.scale = 1, row.start = 0;
    if constexpr (F::ROUNDING == BY_ROW) {
        rotate(x, width);
        row.scale = byte_scale(x, width);
        Words sums = {};
        for (int at = 0; at < width; at += BLOCK, to += stride) {
            sums += to_bytes(x + at, BLOCK, 1 / row.scale, to->bytes);
        }
        row.start = (CODE_BIAS - 128) * lane_sum(sums);
    } else if constexpr (F::ROUNDING == BY_BLOCK) {
        for (int at = 0; at < width; at += BLOCK, to += stride) {
            const float scale = to->scale = byte_scale(x + at, BLOCK);
            for (int first = 0; first < BLOCK; first += F::GROUP) {
                const uint32_t sum =
                    lane_sum(to_bytes(x + at + first, F::GROUP, 1 / scale, to->bytes + first));
                to->starts[first / F::GROUP] = ((F::BITS == 8 ? CODE_BIAS : 0) - F::ZERO) * sum;
                to->sum = scale * float(int32_t(sum));
            }
        }
    } else {
        for (int at = 0; at < width; at += BLOCK, to += stride) __builtin_memcpy(to, x + at, sizeof *to);
    }
}

// The three `multiply` take R rows through V vectors of a panel's outputs, from `column` on.
template <class F, int R, int V>
KV_INLINE void multiply(const uint8_t* panel, int column, const Input<BY_ROW>* x, int blocks, const Row* rows,
                        Prefetcher ahead, Results* y) {
    constexpr int CHAINS =
        R * V <= ACCUMULATORS / 4 ? 2 : 1;  // So that few sums need not wait for each other.
    Words sums[CHAINS][R][V] = {};
    for (int block = 0; block < blocks; block++, x += R) {
        ahead.advance();
        F weights[V];
        KV_UNROLL for (int v = 0; v < V; v++) weights[v] = Layout<F>::block(panel, block, column + v * LANES);
        KV_UNROLL for (int step = 0; step < STEPS; step++) {
            Words codes[V];
            KV_UNROLL for (int v = 0; v < V; v++) codes[v] = weights[v].codes(step);
            KV_UNROLL for (int r = 0; r < R; r++) {
                const Words bytes = four_bytes(x[r].bytes, step);
                Words* to = sums[step % CHAINS][r];
                KV_UNROLL for (int v = 0; v < V; v++) to[v] = dot(to[v], codes[v], bytes);
            }
        }
    }
    KV_UNROLL for (int r = 0; r < R; r++) {
        KV_UNROLL for (int v = 0; v < V; v++) {
            const Words sum = CHAINS == 2 ? sums[0][r][v] + sums[CHAINS - 1][r][v] : sums[0][r][v];
            store(y[r] + column + v * LANES, to_floats(sum + rows[r].start));
        }
    }
}

template <class F, int R, int V>
KV_INLINE void multiply(const uint8_t* panel, int column, const Input<BY_BLOCK>* x, int blocks, const Row*,
                        Prefetcher ahead, Results* y) {
    Floats totals[R][V] = {};
    for (int block = 0; block < blocks; block++, x += R) {
        ahead.advance();
        F weights[V];
        KV_UNROLL for (int v = 0; v < V; v++) weights[v] = Layout<F>::block(panel, block, column + v * LANES);
        KV_UNROLL for (int group = 0; group < BLOCK / F::GROUP; group++) {
            Words sums[R][V];
            KV_UNROLL for (int r = 0; r < R; r++) {
                KV_UNROLL for (int v = 0; v < V; v++) sums[r][v] =
                    F::ZERO ? splat(x[r].starts[group]) : Words{};
            }
            KV_UNROLL for (int i = 0; i < F::GROUP / 4; i++) {
                const int step = group * F::GROUP / 4 + i;
                Words codes[V];
                KV_UNROLL for (int v = 0; v < V; v++) codes[v] = weights[v].codes(step);
                KV_UNROLL for (int r = 0; r < R; r++) {
                    const Words bytes = four_bytes(x[r].bytes, step);
                    KV_UNROLL for (int v = 0; v < V; v++) {
                        Words& sum = sums[r][v];
                        sum = F::BITS == 8 ? dot(sum, codes[v], bytes) : dot_small(sum, codes[v], bytes);
                    }
                }
            }
            KV_UNROLL for (int v = 0; v < V; v++) {
                const Floats scale = weights[v].scale(group),
                             minimum = F::ZERO ? Floats{} : weights[v].minimum();
                KV_UNROLL for (int r = 0; r < R; r++) {
                    totals[r][v] = fma(to_floats(sums[r][v]), scale * x[r].scale, totals[r][v]);
                    if (!F::ZERO) totals[r][v] = fma(minimum, splat(x[r].sum), totals[r][v]);
                }
            }
        }
    }
    KV_UNROLL for (int r = 0; r < R; r++) {
        KV_UNROLL for (int v = 0; v < V; v++) store(y[r] + column + v * LANES, totals[r][v]);
    }
}

template <class F, int R, int V>
KV_INLINE void multiply(const uint8_t* panel, int column, const Input<NOT_ROUNDED>* x, int blocks, const Row*,
                        Prefetcher ahead, Results* y) {
    Floats totals[R][V] = {};
    for (int block = 0; block < blocks; block++, x += R) {
        ahead.advance();
        _Pragma("GCC unroll 1") for (int input = 0; input < BLOCK; input++) {
            KV_UNROLL for (int v = 0; v < V; v++) {
                const Floats weights = Layout<F>::block(panel, block, column + v * LANES).weights(input);
                KV_UNROLL for (int r = 0; r < R; r++) {
                    totals[r][v] = fma(weights, splat(x[r].values[input]), totals[r][v]);
                }
            }
        }
    }
    KV_UNROLL for (int r = 0; r < R; r++) {
        KV_UNROLL for (int v = 0; v < V; v++) store(y[r] + column + v * LANES, totals[r][v]);
    }
}

template <class F, int R>
__attribute__((noinline)) void multiply_tile(const uint8_t* panel, const Input<F::ROUNDING>* x, int blocks,
                                             const Row* rows, Prefetcher ahead, Results* y) {
    // A single row, which is bound by memory, reads more of each line at a time.
    constexpr int V = min(R == 1 ? 2 * STRIP : 2, PANEL / LANES), STRIPS = PANEL / (V * LANES);
    ahead.bytes = ceil_div(ahead.bytes, STRIPS);
    _Pragma("GCC unroll 1") for (int strip = 0; strip < STRIPS; strip++) {
        multiply<F, R, V>(panel, strip * V * LANES, x, blocks, rows, ahead, y);
        ahead.next += ahead.bytes * blocks;
    }
}

// Applies the scales, the bias and the gate, and writes a tile's results to y.
void finish(const Linear& op, const uint8_t* panel, int index, const Row* rows, int count,
            const Results* results) {
    const float *scales = reinterpret_cast<const float*>(panel), *biases = scales + PANEL;
    const Activation gate = op.gate;
    const int width = gate == IDENTITY ? PANEL : PANEL / 2, left = int(op.outputs) - index * width;
    for (int r = 0; r < count; r++) {
        float* y = op.y[rows[r].index] + index * width;
        const auto output = [&](int at) KV_LAMBDA {
            return fma(widen(results[r] + at) * rows[r].scale, widen(scales + at), widen(biases + at));
        };
        for (int at = 0; at < width; at += LANES) {
            Floats value = gate == IDENTITY ? output(at) : activate(gate, output(at)) * output(at + width);
            if (op.adds) value += load_some(y + at, left - at);
            store_some(y + at, value, left - at);
        }
    }
}

// Sorts the rows by expert, and cuts each expert's into tiles of about equal size. `groups` gets the first
// tile of each expert that has any, and one more entry. Returns how many experts those are.
int plan_tiles(const Linear& op, int count, int most, Row* rows, Tile* tiles, int* groups, int* ends) {
    const int experts = int(op.matrix.experts);
    const auto expert_of = [&](int row) { return op.choices ? op.choices[row] : 0; };
    __builtin_memset(ends, 0, (experts + 1) * sizeof(int));
    for (int row = 0; row < count; row++) ends[expert_of(row) + 1]++;
    for (int expert = 0; expert < experts; expert++) ends[expert + 1] += ends[expert];
    for (int row = 0; row < count; row++) rows[ends[expert_of(row)]++].index = row;
    int used = 0, made = 0;
    for (int expert = 0, first = 0; expert < experts; expert++) {
        if (first < ends[expert]) groups[used++] = made;
        for (int left = ceil_div(ends[expert] - first, most); left; left--) {
            tiles[made] = {first, ceil_div(ends[expert] - first, left), expert};
            first += tiles[made++].rows;
        }
    }
    groups[used] = made;
    return used;
}

template <class F>
void run_format(const Linear& op, Step& step) {
    using In = Input<F::ROUNDING>;
    constexpr int MOST = max(F::ROWS, 1), NEAR = 4096;
    const Layout<F> layout{op.matrix};
    if ((step.error = layout.misfit())) return;
    const int count = int(step.rows * op.chosen), width = layout.width, blocks = width / BLOCK;
    const int inputs = int(op.matrix.inputs), experts = int(op.matrix.experts);
    char* memory = step.scratch(step.threads * width * sizeof(float) + 2 * (experts + 1) * sizeof(int) +
                                count * (blocks * sizeof(In) + sizeof(Row) + sizeof(Tile)));
    if (!memory) return;
    float* buffers = reinterpret_cast<float*>(memory);
    In* rounded = reinterpret_cast<In*>(buffers + step.threads * width);
    Row* rows = reinterpret_cast<Row*>(rounded + size_t(count) * blocks);
    Tile* tiles = reinterpret_cast<Tile*>(rows + count);
    int* groups = reinterpret_cast<int*>(tiles + count);
    const int used = plan_tiles(op, count, MOST, rows, tiles, groups, groups + experts + 1);

    step.each(groups[used], count * width > 4096, [&](int item, int thread) {
        const Tile tile = tiles[item];
        float* buffer = buffers + thread * width;
        const float *factors = layout.factors(tile.expert), *gain = op.gain;
        for (int r = 0; r < tile.rows; r++) {
            const float* x = op.x[rows[tile.first + r].index / op.repeats];
            const float norm = gain ? inverse_rms(x, inputs, float(op.epsilon)) : 1;
            for (int at = 0; at < width; at += LANES) {
                Floats value = load_some(x + at, inputs - at);
                if (gain) value = value * norm * load_some(gain + at, inputs - at);
                store(buffer + at, value * widen(factors + at));
            }
            round_row<F>(buffer, width, rows[tile.first + r], rounded + size_t(tile.first) * blocks + r,
                         tile.rows);
        }
    });

    step.each(used * layout.panels, count * layout.expert_bytes > 65536, [&](int item, int) {
        const int group = item / layout.panels, index = item % layout.panels;
        const Tile* own = tiles + groups[group];
        const int sharing = groups[group + 1] - groups[group];
        const uint8_t* panel = layout.panel(own->expert, index);
        // A single pass over the panel looks a little ahead. Several share out the next panel.
        const bool single = sharing == 1 && (own->rows == 1 || 2 * LANES == PANEL);
        Prefetcher ahead{panel + (single ? NEAR : layout.panel_bytes),
                         ceil_div(int(layout.panel_bytes), blocks * sharing)};
        for (const Tile* tile = own; tile < own + sharing; tile++, ahead.next += ahead.bytes * blocks) {
            alignas(64) Results results[MOST];
            const Row* first = rows + tile->first;
            with_constant<MOST>(tile->rows, [&](auto size) KV_LAMBDA {
                const In* x = rounded + size_t(tile->first) * blocks;
                multiply_tile<F, decltype(size)::value>(panel, x, blocks, first, ahead, results);
            });
            finish(op, panel, index, first, tile->rows, results);
        }
    });
}

void run(const Linear& op, Step& step) {
    with_format(op.matrix.format, [&](auto format) { run_format<decltype(format)>(op, step); });
}

}  // namespace

KV_KERNEL(Linear)
