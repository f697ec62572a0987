// Paged causal attention, over a cache of bytes, f16 or f32.
//
// A query keeps a running softmax over spans of two pages. Each SEGMENT of positions has a softmax of its
// own, and those are merged in order. Both depend on positions alone, so threads can share one long sequence.
#include "../rounding.h"
#include "../step.h"

namespace {

constexpr int SPAN = 2 * PAGE, SEGMENT = 8 * SPAN;
constexpr int TEAM = 48;  // How many queries share one pass over the pages. A multiple of 16.
constexpr int BAND = 4;   // How many neighbouring teams take one head before the next.
constexpr size_t MOST_WAITING = 64 << 20;  // Bytes of softmaxes that wait to be merged.
constexpr float UNSEEN = -1e30f;

enum Precision : int64_t { KV_INT8, KV_F16, KV_F32 };

// Where one layer's keys and values are: a block for each head, from `offset` on in each page.
struct Cache {
    char* memory;  // Null if the layer uses the tokens' window tables, whose entries are addresses.
    int64_t pages, page_bytes, offset, block_bytes;
    Precision precision;
    int64_t heads, head_size;
    int64_t window;  // How many positions a query sees, its own included. 0 for all.
};

// Heads that lie `stride` apart in each row. Each is normed, multiplied by its gains and turned by RoPE.
struct Heads {
    Rows x;
    int64_t stride;
    double epsilon;      // Negative if there is no norm.
    const float* gains;  // [heads][head_size], or null.
    Rows waves;          // The cosines, then the sines.
    int64_t pairs;
};

struct Remember {
    Cache cache;
    Heads keys, values;
};

struct Attend {
    Cache cache;
    Heads queries;
    int64_t heads;
    double scale;
    Rows y;
};

// A head's channels are padded with zeros to this `width`.
int width_of(const Cache& cache) { return round_up(int(cache.head_size), 32); }

int first_seen(const Cache& cache, const Token& token) {
    return cache.window ? max(0, int(token.position + 1 - cache.window)) : 0;
}

char* block_at(const Cache& cache, const Step& step, const Token& token, int page, int head) {
    char* start = cache.memory ? cache.memory + step.tables[token.table + page] * cache.page_bytes
                               : reinterpret_cast<char*>(step.tables[token.window_table + page]);
    return start + cache.offset + head * cache.block_bytes;
}

const char* check_tables(const Cache& cache, const Step& step) {
    for (int row = 0, checked = 0; row < step.rows; row++) {
        const Token& token = step.tokens[row];
        const int64_t table = cache.memory ? token.table : token.window_table;
        if (token.position < 0 || table < 0 || table + token.position / PAGE >= step.table_entries) {
            return "a position is outside its block table";
        }
        if (!row || token.table != step.tokens[row - 1].table) checked = first_seen(cache, token) / PAGE;
        for (; checked <= token.position / PAGE; checked++) {
            const uint64_t page = step.tables[table + checked];
            if (cache.memory ? page >= uint64_t(cache.pages) : !page) return "a page is outside the cache";
        }
    }
    return nullptr;
}

void read_head(const Heads& heads, int row, int head, int size, float* to) {
    const float* x = heads.x[row] + head * heads.stride;
    const float norm = heads.epsilon < 0 ? 1 : inverse_rms(x, size, float(heads.epsilon));
    for (int at = 0; at < round_up(size, 32); at += LANES) {
        __builtin_prefetch(x + 4 * heads.x.pitch + at);  // The rows have often left L2.
        const Floats value = load_some(x + at, size - at) * norm;
        store(to + at, heads.gains ? value * load_some(heads.gains + head * size + at, size - at) : value);
    }
    for (int at = 0, pairs = int(heads.pairs); at < pairs; at += LANES) {
        const int left = pairs - at;
        const Floats cos = load_some(heads.waves[row] + at, left),
                     sin = load_some(heads.waves[row] + pairs + at, left);
        const Floats a = load_some(to + at, left), b = load_some(to + pairs + at, left);
        store_some(to + at, a * cos - b * sin, left), store_some(to + pairs + at, b * cos + a * sin, left);
    }
}

// The state of a team of queries, which all read the same head of the same sequence.
struct Team {
    int size, first[TEAM], last[TEAM];  // The positions that each query sees.
    float scales[TEAM];
    uint32_t starts[TEAM];
    // Logarithms are to base 2. `tops` is taken from a span's scores, and `mosts` is its largest in the
    // segment.
    alignas(64) float tops[TEAM], mosts[TEAM], old_shares[TEAM], new_shares[TEAM];
    alignas(64) float scores[TEAM][SPAN];
    uint8_t bytes[TEAM][SPAN];
    Series totals[TEAM];
    float *queries, *sums;  // [size][width]
};

// A block has keys as [width][PAGE], and then values as [PAGE][width].
template <class Number>
struct FloatBlock {
    using Vector = Floats;
    static constexpr bool IN_BYTES = false;
    static constexpr int STEP = 1, LANE_BYTES = sizeof(Number), EXTRA_BYTES = 0;

    static KV_INLINE Floats read(const char* from) { return widen(reinterpret_cast<const Number*>(from)); }

    // A value that overflowed would spoil the page's later users, as infinity times a weight of 0 is NaN.
    static void write(char* block, int width, int slot, float* key, float* value) {
        const Floats limit = splat(sizeof(Number) == 2 ? 65504.f : 3e38f);
        Number *keys = reinterpret_cast<Number*>(block), some[LANES];
        for (int at = 0; at < width; at += LANES) {
            narrow(some, clamp(widen(key + at), -limit, limit));
            for (int i = 0; i < LANES; i++) keys[(at + i) * PAGE + slot] = some[i];
            narrow(keys + (PAGE + slot) * width + at, clamp(widen(value + at), -limit, limit));
        }
    }
};

// A block has rotated keys as unsigned [width / 4][PAGE][4], rotated values as signed [PAGE / 4][width][4],
// and then three floats for each token. The values' scales join the scores as logarithms, and each span's
// weights are rounded to unsigned bytes, so both products are sums of integers.
struct ByteBlock {
    using Vector = Words;
    struct Scales {
        float keys[PAGE], value_logs[PAGE], value_inverses[PAGE];
    };
    static constexpr bool IN_BYTES = true;
    static constexpr int STEP = 4, LANE_BYTES = 4, EXTRA_BYTES = sizeof(Scales);

    static KV_INLINE Words read(const char* from) { return load<Words>(from); }
    static KV_INLINE Scales& scales(char* block, int width) {
        return *reinterpret_cast<Scales*>(block + 2 * PAGE * width);
    }

    // At least log2(x), and at most 0.02 more.
    static float log2_bound(float x) {
        const uint32_t bits = load<uint32_t>(&x);
        const float fraction = float(bits & 0x7FFFFF) * 0x1p-23f;
        return float(int(bits >> 23) - 127) + fraction + 0.3466f * fraction * (1 - fraction) + 0.008f;
    }

    static void write(char* block, int width, int slot, float* key, float* value) {
        Scales& to = scales(block, width);
        rotate(key, width), rotate(value, width);
        const float key_scale = to.keys[slot] = byte_scale(key, width);
        const float log = to.value_logs[slot] = log2_bound(byte_scale(value, width) + 1e-12f);
        const float inverse = to.value_inverses[slot] = exp2(splat(-log))[0];
        char* values = block + (PAGE + slot / 4 * 4) * width;
        const int shift = slot % 4 * 8;
        for (int at = 0; at < width; at += LANES) {
            uint8_t bytes[LANES];
            narrow(bytes, rounded(widen(key + at) * (1 / key_scale)) + 128);
            KV_UNROLL for (int i = 0; i < LANES; i += 4) {
                store(block + (at + i) * PAGE + 4 * slot, load<uint32_t>(bytes + i));
            }
            const Words others = load<Words>(values + 4 * at) & ~(255u << shift);
            store(values + 4 * at, others | (rounded(widen(value + at) * inverse) & 255) << shift);
        }
    }
};

template <class Body>
KV_INLINE void with_block(const Cache& cache, Step& step, Body body) {
    if ((step.error = check_tables(cache, step))) return;
    const auto checked = [&](auto block) {
        using B = decltype(block);
        if (cache.block_bytes == 2 * PAGE * width_of(cache) * B::LANE_BYTES / B::STEP + B::EXTRA_BYTES)
            body(block);
        else
            step.error = "a block of the cache has the wrong size";
    };
    if (cache.precision == KV_INT8) return checked(ByteBlock());
    cache.precision == KV_F16 ? checked(FloatBlock<Half>()) : checked(FloatBlock<float>());
}

void run(const Remember& op, Step& step) {
    const int width = width_of(op.cache), size = int(op.cache.head_size);
    float* buffers = reinterpret_cast<float*>(step.scratch(step.threads * 2 * width * sizeof(float)));
    if (!buffers) return;
    // Tokens share words of a block, so each block is written by one thread.
    int starts[MOST_ROWS + 1];
    const int runs = step.find_runs(starts, PAGE);
    with_block(op.cache, step, [&](auto block) {
        step.each(runs * int(op.cache.heads), step.rows * op.cache.heads > 12, [&](int item, int thread) {
            float *key = buffers + thread * 2 * width, *value = key + width;
            const int run = item / int(op.cache.heads), head = item % int(op.cache.heads);
            for (int row = starts[run]; row < starts[run + 1]; row++) {
                const Token& token = step.tokens[row];
                read_head(op.keys, row, head, size, key), read_head(op.values, row, head, size, value);
                char* to = block_at(op.cache, step, token, int(token.position / PAGE), head);
                block.write(to, width, int(token.position % PAGE), key, value);
            }
        });
    });
}

// The blocks of a span, and those of the next, which are prefetched.
struct Span {
    char *blocks[2], *next[2];
    int width;
};

// Scores R queries from `first` on against a span's keys.
template <class B, int R>
__attribute__((noinline)) void score(Team& team, int first, const Span& span) {
    using Vector = typename B::Vector;
    constexpr int V = STRIP, PITCH = PAGE * B::LANE_BYTES;
    const int width = span.width;
    const float* queries = team.queries + first * width;
    for (int column = 0; column < SPAN; column += V * LANES) {
        const auto page = [&](int v) KV_LAMBDA { return (column + v * LANES) / PAGE; };
        const auto slot = [&](int v) KV_LAMBDA { return (column + v * LANES) % PAGE; };
        Vector sums[R][V];
        KV_EACH (r, R) {
            KV_EACH (v, V) sums[r][v] = Vector(splat(B::IN_BYTES ? team.starts[first + r] : 0u));
        }
        _Pragma("GCC unroll 1") for (int step = 0; step < width / B::STEP; step++) {
            Vector keys[V];
            KV_EACH (v, V) {
                const int at = step * PITCH + slot(v) * B::LANE_BYTES;
                keys[v] = B::read(span.blocks[page(v)] + at);
                if (v * LANES * B::LANE_BYTES % 64 == 0) __builtin_prefetch(span.next[page(v)] + at, 0, 2);
            }
            KV_EACH (r, R) {
                const Vector query = Vector(splat(load<uint32_t>(queries + r * width + step)));
                KV_EACH (v, V) {
                    if constexpr (B::IN_BYTES)
                        sums[r][v] = dot(sums[r][v], keys[v], query);
                    else
                        sums[r][v] = fma(keys[v], query, sums[r][v]);
                }
            }
        }
        KV_EACH (v, V) {
            KV_EACH (r, R) {
                float* to = team.scores[first + r] + column + v * LANES;
                if constexpr (B::IN_BYTES) {
                    const auto& scales = B::scales(span.blocks[page(v)], width);
                    const Floats sum = to_floats(sums[r][v]) * team.scales[first + r];
                    store(to, fma(sum, widen(scales.keys + slot(v)), widen(scales.value_logs + slot(v))));
                } else {
                    store(to, sums[r][v] * team.scales[first + r]);
                }
            }
        }
    }
}

// 2^(x - HEADROOM) to a ten-thousandth, for x from 0 to 120. That is fine enough for what becomes a byte.
constexpr int HEADROOM = 100;
template <int COUNT>
KV_INLINE void rough_exp2(Floats (&x)[COUNT]) {
    constexpr float terms[] = {0.9999252f, 0.6958334f, 0.2260673f, 0.0780246f}, unit = 0x1p-100f;
    Floats rests[COUNT], series[COUNT];
    KV_EACH (v, COUNT) rests[v] = fraction(x[v]), series[v] = splat(terms[3] * unit);
    KV_EACH (i, 3) {
        KV_EACH (v, COUNT) series[v] = fma(series[v], rests[v], splat(terms[2 - i] * unit));
    }
    KV_EACH (v, COUNT) x[v] = times_power(series[v], x[v]);
}

// Turns the scores of the span that begins at position `start` into weights, of which the largest is 1 or
// 255.
template <class B, bool MASKED>
struct Weighing {
    static constexpr int VECTORS = SPAN / LANES;
    static constexpr int INTERLEAVED = ceil_div(8, VECTORS);  // Queries whose latencies overlap.
    Team& team;
    const Span& span;
    int start;

    // `x` where query q sees the positions of vector v, and `other` elsewhere.
    KV_INLINE Floats if_seen(int q, int v, Floats x, Floats other) const {
        if (!MASKED) return x;
        const Ints positions = lane_numbers() + (start + v * LANES);
        return (positions >= team.first[q]) & (positions <= team.last[q]) ? x : other;
    }

    // Every COUNT-th lane from i on has part of the largest score of query `first` + i.
    template <int COUNT>
    KV_INLINE Floats largest_scores(int first) const {
        if constexpr (COUNT == 1) {
            Floats top = {};
            KV_EACH (v, VECTORS) {
                const Floats scores = if_seen(first, v, widen(team.scores[first] + v * LANES), splat(UNSEEN));
                top = v ? larger(top, scores) : scores;
            }
            return top;
        } else {
            constexpr int HALF = COUNT / 2;
            const Floats a = largest_scores<HALF>(first);
            const Floats b = first + HALF < team.size ? largest_scores<HALF>(first + HALF) : a;
            const Ints upper = (lane_numbers() & HALF) != 0;
            return larger(upper ? b : a, swapped(upper ? a : b, HALF));
        }
    }

    template <int R>
    KV_INLINE void weigh(int first) const {
        Floats weights[R * VECTORS];
        KV_EACH (i, R * VECTORS) {
            const int q = first + i / VECTORS;
            const Floats below = widen(team.scores[q] + i % VECTORS * LANES) - team.tops[q];
            weights[i] = B::IN_BYTES ? larger(Floats{}, below) : below;
        }
        B::IN_BYTES ? rough_exp2(weights) : exp2(weights);
        Series totals[R];
        KV_EACH (v, VECTORS)
            KV_EACH (r, R) {
                const int q = first + r;
                const Floats weight = if_seen(q, v, weights[r * VECTORS + v], Floats{});
                Floats& total = totals[r].parts[v % Series::PARTS];
                if constexpr (B::IN_BYTES) {
                    narrow(team.bytes[q] + v * LANES, Words(weight + ROUNDER));
                    const auto& scales = B::scales(span.blocks[v * LANES / PAGE], span.width);
                    total =
                        fma(weight, if_seen(q, v, widen(scales.value_inverses + v * LANES % PAGE), Floats{}),
                            total);
                } else {
                    store(team.scores[q] + v * LANES, weight), total += weight;
                }
            }
        KV_EACH (r, R)
            KV_EACH (i, Series::PARTS) {
                Floats& total = team.totals[first + r].parts[i];
                total = fma(totals[r].parts[i], splat(team.new_shares[first + r]),
                            total * team.old_shares[first + r]);
            }
    }

    __attribute__((noinline)) void run() const {
        for (int q = 0; q < team.size; q += LANES) {
            Floats top = largest_scores<LANES>(q);
            // The margin keeps the rounding of a huge score from taking its weight past 255.
            if (B::IN_BYTES)
                top -= HEADROOM + 7.9943f - (top == UNSEEN ? Floats{} : magnitude(top) * 0x1p-22f);
            const Floats old = widen(team.mosts + q), most = larger(old, top);
            store(team.tops + q, top), store(team.mosts + q, most);
            store(team.old_shares + q, exp2(old - most)), store(team.new_shares + q, exp2(top - most));
        }
        int q = 0;
        for (; q + INTERLEAVED <= team.size; q += INTERLEAVED) weigh<INTERLEAVED>(q);
        for (; q < team.size; q++) weigh<1>(q);
    }
};

// Adds a span's weighted values to the sums of R queries, for V vectors of channels from `channel` on.
template <class B, int R, int V>
__attribute__((noinline)) void gather(Team& team, int first, const Span& span, int channel) {
    using Vector = typename B::Vector;
    constexpr int STEPS = PAGE / B::STEP;
    const int width = span.width, pitch = width * B::LANE_BYTES;
    Vector sums[R][V] = {}, bias[V] = {};
    _Pragma("GCC unroll 1") for (int page = 0; page < 2; page++) {
        const int offset = STEPS * pitch + channel * B::LANE_BYTES;
        const char *from = span.blocks[page] + offset, *next = span.next[page] + offset;
        _Pragma("GCC unroll 1") for (int step = page * STEPS; step < (page + 1) * STEPS; step++) {
            Vector values[V];
            KV_EACH (v, V) {
                const int at = v * LANES * B::LANE_BYTES;
                values[v] = B::read(from + at);
                if (at % 64 == 0) __builtin_prefetch(next + at, 0, 2);
                if constexpr (B::IN_BYTES && CODE_BIAS) bias[v] = dot(bias[v], Words{}, values[v]);
            }
            from += pitch, next += pitch;
            KV_EACH (r, R) {
                KV_EACH (v, V) {
                    if constexpr (B::IN_BYTES) {
                        sums[r][v] = dot(sums[r][v], splat(load<uint32_t>(team.bytes[first + r] + 4 * step)),
                                         values[v]);
                    } else {
                        sums[r][v] = fma(splat(team.scores[first + r][step]), values[v], sums[r][v]);
                    }
                }
            }
        }
    }
    float* to = team.sums + first * width + channel;
    KV_UNROLL for (int r = 0; r < R; r++, to += width) {
        const Floats old_share = splat(team.old_shares[first + r]),
                     new_share = splat(team.new_shares[first + r]);
        KV_EACH (v, V) {
            Floats sum;
            if constexpr (B::IN_BYTES)
                sum = to_floats(sums[r][v] - bias[v]);
            else
                sum = sums[r][v];
            store(to + v * LANES, fma(sum, new_share, widen(to + v * LANES) * old_share));
        }
    }
}

// Calls body(first, Constant<size>) for tiles of about equal size.
template <class Body>
KV_INLINE void for_each_tile(int count, Body body) {
    constexpr int MOST = ACCUMULATORS / STRIP;
    for (int first = 0, left = ceil_div(count, MOST); left; left--) {
        const int size = left == 1 ? count - first : ceil_div(count - first, left);
        with_constant<MOST>(size, [&](auto constant) KV_LAMBDA { body(first, constant); });
        first += size;
    }
}

template <class B>
void attend_span(Team& team, const Span& span, int start) {
    for (int at = 0; at < B::EXTRA_BYTES; at += 64) {
        for (char* next : span.next) __builtin_prefetch(next + 2 * PAGE * span.width + at, 0, 2);
    }
    for_each_tile(team.size,
                  [&](int first, auto size) { score<B, decltype(size)::value>(team, first, span); });
    const bool whole = team.first[team.size - 1] <= start && start + SPAN - 1 <= team.last[0];
    whole ? Weighing<B, false>{team, span, start}.run() : Weighing<B, true>{team, span, start}.run();
    for_each_tile(team.size, [&](int first, auto size) {
        constexpr int R = decltype(size)::value;
        int at = 0;
        for (; at + STRIP * LANES <= span.width; at += STRIP * LANES)
            gather<B, R, STRIP>(team, first, span, at);
        if constexpr (STRIP * LANES > 32) {
            if (at < span.width) gather<B, R, 32 / LANES>(team, first, span, at);
        }
    });
}

// A query's softmax over some positions is `width` sums, and then these.
struct Tail {
    float most, total, padding[14];
};

void clear(float* softmax, int width) { reinterpret_cast<Tail*>(softmax + width)->most = UNSEEN; }

void merge(float* softmax, int width, const float* sums, const Tail& other) {
    Tail& tail = *reinterpret_cast<Tail*>(softmax + width);
    if (tail.most == UNSEEN) {
        for (int at = 0; at < width; at += LANES) store(softmax + at, widen(sums + at));
        return void((tail.most = other.most, tail.total = other.total));
    }
    const Floats gap = splat(tail.most - other.most), lesser = exp2(-magnitude(gap));
    const Floats own = gap > 0.f ? splat(1.f) : lesser, share = gap > 0.f ? lesser : splat(1.f);
    const float most = tail.most > other.most ? tail.most : other.most;
    for (int at = 0; at < width; at += LANES) {
        store(softmax + at, fma(widen(sums + at), share, widen(softmax + at) * own));
    }
    tail.most = most, tail.total = other.total * share[0] + tail.total * own[0];
}

// One run of an Attend. For each head of the cache, query i is of row i / group.
template <class B>
struct Attention {
    const Attend& op;
    Step& step;
    const int size = int(op.cache.head_size), width = width_of(op.cache),
              group = int(op.heads / op.cache.heads);
    const int pitch = width + sizeof(Tail) / sizeof(float);
    const float unrotate = B::IN_BYTES ? 1.f / float(rotation_block(width)) : 1;

    const Token& token_of(int query) const { return step.tokens[query / group]; }

    // Each loop is short, so that the processor overlaps the work of several queries.
    void prepare(Team& team, int head, int begin, int end) const {
        const int count = team.size = end - begin;
        float* floats = B::IN_BYTES ? team.sums : team.queries;
        for (int q = 0; q < count; q++) {
            const Token& token = token_of(begin + q);
            team.first[q] = first_seen(op.cache, token), team.last[q] = int(token.position);
            read_head(op.queries, (begin + q) / group, head * group + (begin + q) % group, size,
                      floats + q * width);
            team.scales[q] = 1;
        }
        if constexpr (B::IN_BYTES) {
            for (int q = 0; q < count; q++) rotate(floats + q * width, width);
            for (int q = 0; q < count; q++) team.scales[q] = byte_scale(floats + q * width, width);
            for (int q = 0; q < count; q++) {
                uint8_t* bytes = reinterpret_cast<uint8_t*>(team.queries + q * width);
                team.starts[q] = (CODE_BIAS - 128) *
                                 lane_sum(to_bytes(floats + q * width, width, 1 / team.scales[q], bytes));
            }
        }
        for (int q = 0; q < count; q++) team.scales[q] *= float(op.scale) * LOG2_E * unrotate;
    }

    // Merges what the team sees of a segment into its `softmaxes`.
    void attend(Team& team, const Token& token, int head, int segment, float* softmaxes) const {
        const int first = team.first[0], last = team.last[team.size - 1];
        // Pages that no query sees may not exist, so the nearest that does stands in, and is masked.
        const auto block = [&](int page) {
            return block_at(op.cache, step, token, min(max(page, first / PAGE), last / PAGE), head);
        };
        __builtin_memset(team.sums, 0, team.size * width * sizeof(float));
        for (int q = 0; q < round_up(team.size, LANES); q++) team.mosts[q] = UNSEEN;
        for (int q = 0; q < team.size; q++) team.totals[q] = Series();
        const int end = min(last + 1, (segment + 1) * SEGMENT);
        for (int start = max(segment * SEGMENT, first / SPAN * SPAN); start < end; start += SPAN) {
            const int page = start / PAGE;
            attend_span<B>(team, {{block(page), block(page + 1)}, {block(page + 2), block(page + 3)}, width},
                           start);
        }
        for (int q = 0; q < team.size; q++) {
            merge(softmaxes + q * pitch, width, team.sums + q * width,
                  {team.mosts[q], team.totals[q].sum(), {}});
        }
    }

    void finish(float* softmax, int head, int query) const {
        if (B::IN_BYTES) rotate_back(softmax, width);
        const float factor = unrotate / reinterpret_cast<Tail*>(softmax + width)->total;
        float* y = op.y[query / group] + (head * group + query % group) * size;
        for (int at = 0; at < size; at += LANES) store_some(y + at, widen(softmax + at) * factor, size - at);
    }

    void run() {
        struct Range {
            int begin, end, first_segment, segments;
        };
        int starts[MOST_ROWS + 1], teams = 0, longest = 0, largest = 0;
        const int runs = step.find_runs(starts), heads = int(op.cache.heads);
        const auto for_each_team = [&](auto body) {
            for (int run = 0; run < runs; run++) {
                for (int begin = starts[run] * group, stop = starts[run + 1] * group; begin < stop;
                     begin += TEAM) {
                    const int end = min(begin + TEAM, stop),
                              first = first_seen(op.cache, token_of(begin)) / SEGMENT;
                    body(Range{begin, end, first, int(token_of(end - 1).position / SEGMENT) + 1 - first});
                }
            }
        };
        for_each_team([&](Range range) {
            teams++, longest = max(longest, range.segments), largest = max(largest, range.end - range.begin);
        });
        // With few teams, each segment is an item of its own, whose softmaxes wait to be merged.
        const size_t waiting_bytes = size_t(teams) * heads * longest * largest * pitch * sizeof(float);
        const bool splits =
            step.threads > 1 && teams * heads < 4 * step.threads && waiting_bytes < MOST_WAITING;
        const int parts = splits ? longest : 1;
        const size_t own_bytes = sizeof(Team) + TEAM * (2 * width + pitch) * sizeof(float);
        const size_t part_floats = parts > 1 ? largest * pitch : 0, items = size_t(heads) * teams * parts;
        char* memory = step.scratch(step.threads * own_bytes + items * part_floats * sizeof(float) +
                                    teams * sizeof(Range));
        if (!memory) return;
        float* waiting = reinterpret_cast<float*>(memory + step.threads * own_bytes);
        Range *ranges = reinterpret_cast<Range*>(waiting + items * part_floats), *next = ranges;
        for_each_team([&](Range range) { *next++ = range; });
        // A few neighbouring teams take each head in turn, so that its pages stay in their thread's cache.
        const auto band = [&](int job) { return min(BAND, teams - job / (BAND * heads) * BAND); };
        const auto head_of = [&](int job) { return job % (BAND * heads) / band(job); };
        const auto range_of = [&](int job) {
            return ranges[job / (BAND * heads) * BAND + job % (BAND * heads) % band(job)];
        };

        step.each(int(items), true, [&](int item, int thread) {
            const int head = head_of(item / parts), part = item % parts;
            const Range range = range_of(item / parts);
            if (part >= range.segments) return;
            Team& team = *reinterpret_cast<Team*>(memory + thread * own_bytes);
            team.queries = reinterpret_cast<float*>(&team + 1), team.sums = team.queries + TEAM * width;
            float* softmaxes = parts > 1 ? waiting + item * part_floats : team.sums + TEAM * width;
            prepare(team, head, range.begin, range.end);
            for (int q = 0; q < team.size; q++) clear(softmaxes + q * pitch, width);
            for (int i = part; i < range.segments; i += parts) {
                attend(team, token_of(range.begin), head, range.first_segment + i, softmaxes);
            }
            for (int q = 0; parts == 1 && q < team.size; q++)
                finish(softmaxes + q * pitch, head, range.begin + q);
        });
        step.each(parts > 1 ? heads * teams : 0, items * largest > 256, [&](int item, int) {
            const Range range = range_of(item);
            for (int query = range.begin; query < range.end; query++) {
                float* softmax = waiting + item * parts * part_floats + (query - range.begin) * pitch;
                for (int part = 1; part < range.segments; part++) {
                    const float* other = softmax + part * part_floats;
                    merge(softmax, width, other, load<Tail>(other + width));
                }
                finish(softmax, head_of(item), query);
            }
        });
    }
};

void run(const Attend& op, Step& step) {
    with_block(op.cache, step, [&](auto block) { Attention<decltype(block)>{op, step}.run(); });
}

}  // namespace

KV_KERNEL(Remember)
KV_KERNEL(Attend)
