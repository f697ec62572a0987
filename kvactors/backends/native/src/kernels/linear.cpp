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
        if (STREAMS_PAST_CACHES) {
            for (int at = 0; at < bytes; at += 64) __builtin_prefetch(next + at, 0, 0);
        } else {
            for (int at = 0; at < bytes; at += 64) __builtin_prefetch(next + at, 0, 2);
        }
        next += bytes;
    }
};

KV_INLINE Words four_bytes(const uint8_t* bytes, int step) { return splat(load<uint32_t>(bytes + 4 * step)); }

// Takes a row through the norm's gain and the matrix's factors. Returns the rest of the norm, a factor.
float read_row(const Linear& op, const float* x, const float* factors, int width, float* to) {
    const float* gain = op.gain;
    const int inputs = int(op.matrix.inputs);
    Series squares;
    for (int first = 0; first < width; first += 16) {
        KV_EACH (i, Series::PARTS) {
            const int at = first + i * LANES;
            Floats value = load_some(x + at, inputs - at);
            if (!i) __builtin_prefetch(x + op.x.pitch + at);  // The next row has often left L2.
            if (gain) {
                squares.parts[i] = fma(value, value, squares.parts[i]);
                value *= load_some(gain + at, inputs - at);
            }
            store(to + at, value * widen(factors + at));
        }
    }
    return gain ? 1 / __builtin_sqrtf(squares.sum() / float(inputs) + float(op.epsilon)) : 1;
}

template <class F>
void round_row(float* x, int width, Row& row, Input<F::ROUNDING>* to, int stride) {
    if constexpr (F::ROUNDING == BY_ROW) {
        rotate(x, width);
        const float scale = byte_scale(x, width);
        Words sums = {};
        for (int at = 0; at < width; at += BLOCK, to += stride) {
            sums += to_bytes(x + at, BLOCK, 1 / scale, to->bytes);
        }
        row.scale *= scale, row.start = (CODE_BIAS - 128) * lane_sum(sums);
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

template <class F>
constexpr bool UNPACKS = F::Unpacked::SPAN != F::SPAN;

// Writes part of a line of the unpacked `copy` of a panel, if one is wanted. Only large tiles have followers.
template <class F, int R, int V>
KV_INLINE void keep(uint8_t* copy, int block, int line, int column, const Words (&words)[V]) {
    if (!UNPACKS<F> || 2 * R <= F::ROWS || !copy) return;
    uint8_t* to = copy + HEADER + size_t(block) * F::Unpacked::SPAN_BYTES + line * LINE + 4 * column;
    KV_EACH (v, V) store(to + 4 * v * LANES, words[v]);
}

// The three `multiply` take R rows through V vectors of a panel's outputs, from `column` on.
template <class F, int R, int V>
KV_INLINE void multiply(const uint8_t* panel, int column, const Input<BY_ROW>* x, int blocks, const Row* rows,
                        Prefetcher ahead, Results* y, uint8_t* copy) {
    constexpr int CHAINS =
        R * V <= ACCUMULATORS / 4 ? 2 : 1;  // So that few sums need not wait for each other.
    Words sums[CHAINS][R][V] = {};
    for (int block = 0; block < blocks; block++, x += R) {
        ahead.advance();
        F weights[V];
        KV_EACH (v, V) weights[v] = Layout<F>::block(panel, block, column + v * LANES);
        KV_EACH (step, STEPS) {
            Words codes[V];
            KV_EACH (v, V) codes[v] = weights[v].codes(step);
            keep<F, R>(copy, block, step, column, codes);
            KV_EACH (r, R) {
                const Words bytes = four_bytes(x[r].bytes, step);
                Words* to = sums[step % CHAINS][r];
                KV_EACH (v, V) to[v] = dot(to[v], codes[v], bytes);
            }
        }
    }
    KV_EACH (r, R) {
        KV_EACH (v, V) {
            const Words sum = CHAINS == 2 ? sums[0][r][v] + sums[CHAINS - 1][r][v] : sums[0][r][v];
            store(y[r] + column + v * LANES, to_floats(sum + rows[r].start));
        }
    }
}

template <class F, int R, int V>
KV_INLINE void multiply(const uint8_t* panel, int column, const Input<BY_BLOCK>* x, int blocks, const Row*,
                        Prefetcher ahead, Results* y, uint8_t* copy) {
    Floats totals[R][V] = {};
    for (int block = 0; block < blocks; block++, x += R) {
        ahead.advance();
        F weights[V];
        KV_EACH (v, V) weights[v] = Layout<F>::block(panel, block, column + v * LANES);
        KV_EACH (group, BLOCK / F::GROUP) {
            Words sums[R][V];
            KV_EACH (r, R) {
                KV_EACH (v, V) sums[r][v] = F::ZERO ? splat(x[r].starts[group]) : Words{};
            }
            KV_EACH (i, F::GROUP / 4) {
                const int step = group * F::GROUP / 4 + i;
                Words codes[V];
                KV_EACH (v, V) codes[v] = weights[v].codes(step);
                keep<F, R>(copy, block, step, column, codes);
                KV_EACH (r, R) {
                    const Words bytes = four_bytes(x[r].bytes, step);
                    KV_EACH (v, V) {
                        Words& sum = sums[r][v];
                        sum = F::BITS == 8 ? dot(sum, codes[v], bytes) : dot_small(sum, codes[v], bytes);
                    }
                }
            }
            KV_EACH (v, V) {
                const Floats scale = weights[v].scale(group),
                             minimum = F::ZERO ? Floats{} : weights[v].minimum();
                keep<F, R>(copy, block, STEPS + group, column + v * LANES, {Words(scale)});
                if (!F::ZERO) keep<F, R>(copy, block, STEPS + 1, column + v * LANES, {Words(minimum)});
                KV_EACH (r, R) {
                    totals[r][v] = fma(to_floats(sums[r][v]), scale * x[r].scale, totals[r][v]);
                    if (!F::ZERO) totals[r][v] = fma(minimum, splat(x[r].sum), totals[r][v]);
                }
            }
        }
    }
    KV_EACH (r, R) {
        KV_EACH (v, V) store(y[r] + column + v * LANES, totals[r][v]);
    }
}

template <class F, int R, int V>
KV_INLINE void multiply(const uint8_t* panel, int column, const Input<NOT_ROUNDED>* x, int blocks, const Row*,
                        Prefetcher ahead, Results* y, uint8_t*) {
    Floats totals[R][V] = {};
    for (int block = 0; block < blocks; block++, x += R) {
        ahead.advance();
        _Pragma("GCC unroll 1") for (int input = 0; input < BLOCK; input++) {
            KV_EACH (v, V) {
                const Floats weights = Layout<F>::block(panel, block, column + v * LANES).weights(input);
                KV_EACH (r, R) {
                    totals[r][v] = fma(weights, splat(x[r].values[input]), totals[r][v]);
                }
            }
        }
    }
    KV_EACH (r, R) {
        KV_EACH (v, V) store(y[r] + column + v * LANES, totals[r][v]);
    }
}

template <class F, int R>
__attribute__((noinline)) void multiply_tile(const uint8_t* panel, const Input<F::ROUNDING>* x, int blocks,
                                             const Row* rows, Prefetcher ahead, Results* y, uint8_t* copy) {
    // A single row, which is bound by memory, reads more of each line at a time.
    constexpr int V = min(R == 1 ? 2 * STRIP : 2, PANEL / LANES), STRIPS = PANEL / (V * LANES);
    ahead.bytes = ceil_div(ahead.bytes, STRIPS);
    _Pragma("GCC unroll 1") for (int strip = 0; strip < STRIPS; strip++) {
        multiply<F, R, V>(panel, strip * V * LANES, x, blocks, rows, ahead, y, copy);
        ahead.next += ahead.bytes * blocks;
    }
}

// A tile's part of y is a line or two in each row, which no processor would foresee.
KV_INLINE void prefetch_outputs(const Linear& op, int index, const Row* rows, int count) {
    const int width = op.gate == IDENTITY ? PANEL : PANEL / 2;
    for (int r = 0; r < count; r++) {
        const float* y = op.y[rows[r].index] + index * width;
        __builtin_prefetch(y, 1), __builtin_prefetch(y + width - 1, 1);
    }
}

// Applies the scales, the bias and the gate, and writes a tile's results to y.
template <bool GATED>
void finish(const Linear& op, const uint8_t* panel, int index, const Row* rows, int count,
            const Results* results) {
    constexpr int WIDTH = GATED ? PANEL / 2 : PANEL;
    constexpr int INTERLEAVED = GATED ? ceil_div(ACCUMULATORS, 4) : 1;  // Rows whose latencies overlap.
    const Rows y = {op.y.data + index * WIDTH, op.y.pitch};
    const Activation gate = op.gate;
    const bool adds = op.adds;
    for (int at = 0, left = int(op.outputs) - index * WIDTH; at < WIDTH; at += LANES, left -= LANES) {
        const float* header = reinterpret_cast<const float*>(panel) + at;
        const Floats scale = widen(header), bias = widen(header + PANEL);
        for (int first = 0; first < count; first += INTERLEAVED) {
            Floats values[INTERLEAVED];
            KV_EACH (i, INTERLEAVED) {
                const int r = min(first + i, count - 1);
                values[i] = fma(widen(results[r] + at) * rows[r].scale, scale, bias);
            }
            if (GATED) activate(gate, values);
            KV_EACH (i, INTERLEAVED) {
                const int r = first + i;
                if (r >= count) break;
                if (GATED) {
                    const Floats up = widen(results[r] + WIDTH + at) * rows[r].scale;
                    values[i] *= fma(up, widen(header + WIDTH), widen(header + WIDTH + PANEL));
                }
                float* to = y[rows[r].index] + at;
                store_some(to, adds ? values[i] + load_some(to, left) : values[i], left);
            }
        }
    }
}

// Sorts the rows into `teams`, which each make their own pass over a matrix, and cuts each team into tiles of
// about equal size. With experts, each has a team. `starts` gets the first tile of each team that has rows,
// and one more entry. Returns how many teams those are.
int plan_tiles(const Linear& op, int count, int teams, int most, Row* rows, Tile* tiles, int* starts,
               int* ends) {
    const auto team_of = [&](int row) { return op.choices ? op.choices[row] : row * teams / count; };
    __builtin_memset(ends, 0, (teams + 1) * sizeof(int));
    for (int row = 0; row < count; row++) ends[team_of(row) + 1]++;
    for (int team = 0; team < teams; team++) ends[team + 1] += ends[team];
    for (int row = 0; row < count; row++) rows[ends[team_of(row)]++].index = row;
    int used = 0, made = 0;
    for (int team = 0, first = 0; team < teams; team++) {
        if (first < ends[team]) starts[used++] = made;
        for (int left = ceil_div(ends[team] - first, most); left; left--) {
            tiles[made] = {first, ceil_div(ends[team] - first, left), op.choices ? team : 0};
            first += tiles[made++].rows;
        }
    }
    starts[used] = made;
    return used;
}

template <class F>
void run_format(const Linear& op, Step& step) {
    using In = Input<F::ROUNDING>;
    using Unpacked = typename F::Unpacked;
    constexpr int MOST = max(F::ROWS, 1), NEAR = 4096, TEAM_ROWS = 32,
                  TILES_TO_UNPACK = F::ROUNDING == BY_ROW ? 4 : 8;
    constexpr size_t SMALL_BYTES = 3 << 20;
    const Layout<F> layout{op.matrix};
    if ((step.error = layout.misfit())) return;
    const int count = int(step.rows * op.chosen), width = layout.width, blocks = width / BLOCK;
    // A small matrix is quicker to read twice than the rows are to move between the threads' caches.
    const int shares = layout.expert_bytes < SMALL_BYTES ? min(int(step.threads), count / TEAM_ROWS) : 1;
    const int teams = op.choices ? int(op.matrix.experts) : max(shares, 1);
    const size_t own_bytes = UNPACKS<F> ? HEADER + blocks * Unpacked::SPAN_BYTES : width * sizeof(float);
    char* memory = step.scratch(step.threads * own_bytes + 2 * (teams + 1) * sizeof(int) +
                                count * (blocks * sizeof(In) + sizeof(Row) + sizeof(Tile)));
    if (!memory) return;
    In* rounded = reinterpret_cast<In*>(memory + step.threads * own_bytes);
    Row* rows = reinterpret_cast<Row*>(rounded + size_t(count) * blocks);
    Tile* tiles = reinterpret_cast<Tile*>(rows + count);
    int* starts = reinterpret_cast<int*>(tiles + count);
    const int used = plan_tiles(op, count, teams, MOST, rows, tiles, starts, starts + teams + 1);

    step.each(starts[used], count * width > 4096, [&](int item, int thread) {
        const Tile tile = tiles[item];
        float* buffer = reinterpret_cast<float*>(memory + thread * own_bytes);
        for (int r = 0; r < tile.rows; r++) {
            Row& row = rows[tile.first + r];
            row.scale =
                read_row(op, op.x[row.index / int(op.repeats)], layout.factors(tile.expert), width, buffer);
            round_row<F>(buffer, width, row, rounded + size_t(tile.first) * blocks + r, tile.rows);
        }
    });

    step.each(used * layout.panels, count * layout.expert_bytes > 65536, [&](int item, int thread) {
        const int team = item / layout.panels, index = item % layout.panels;
        const Tile* own = tiles + starts[team];
        const int sharing = starts[team + 1] - starts[team];
        const uint8_t* panel = layout.panel(own->expert, index);
        // A single pass over the panel looks a little ahead. Several share out the next panel.
        const bool single = sharing == 1 && (own->rows == 1 || 2 * LANES == PANEL);
        Prefetcher ahead{panel + (single ? NEAR : layout.panel_bytes),
                         ceil_div(int(layout.panel_bytes), blocks * sharing)};
        // The first tile leaves an unpacked copy of the panel for the others.
        uint8_t* copy = UNPACKS<F> && sharing >= TILES_TO_UNPACK
                            ? reinterpret_cast<uint8_t*>(memory + thread * own_bytes)
                            : nullptr;
        for (const Tile* tile = own; tile < own + sharing; tile++, ahead.next += ahead.bytes * blocks) {
            alignas(64) Results results[MOST];
            const Row* first = rows + tile->first;
            const In* x = rounded + size_t(tile->first) * blocks;
            prefetch_outputs(op, index, first, tile->rows);
            with_constant<MOST>(tile->rows, [&](auto size) KV_LAMBDA {
                constexpr int R = decltype(size)::value;
                if (copy && tile != own)
                    multiply_tile<Unpacked, R>(copy, x, blocks, first, ahead, results, nullptr);
                else
                    multiply_tile<F, R>(panel, x, blocks, first, ahead, results, copy);
            });
            (op.gate == IDENTITY ? finish<false> : finish<true>)(op, panel, index, first, tile->rows,
                                                                 results);
        }
    });
}

void run(const Linear& op, Step& step) {
    with_format(op.matrix.format, [&](auto format) { run_format<decltype(format)>(op, step); });
}

}  // namespace

KV_KERNEL(Linear)
