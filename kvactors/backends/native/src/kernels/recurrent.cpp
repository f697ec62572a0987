// The mixers whose state has a fixed size. Each takes a sequence's tokens one at a time, so chunking cannot
// change a bit. A layer's state lies at `offset` in each token's.
#include "../step.h"
#include "../vector.h"

namespace {

// Each channel of x becomes the activation of a weighted sum of its last `taps` values. The state is the
// previous ones, as [taps - 1][channels rounded up to 16].
struct Convolve {
    Rows x;
    int64_t channels, taps, offset;
    const float* weights;  // [taps + 1][channels]: from the oldest position to the newest, and then the bias.
    Activation activation;
};

// The gated delta rule, as `GatedDelta` in models/spec.py gives it. The queries and keys are already scaled.
// The state is [heads][strips][key_size][COLUMNS], for strips of a head's values.
struct Delta {
    Rows queries, keys, values;
    Rows controls;  // Each head's rate, then each one's step.
    Rows y;
    int64_t heads, key_size, value_size, offset;
    const float *log_decays, *step_biases;
    const int32_t* key_heads;
};

constexpr int COLUMNS = 64;

// Calls body(first row, end row, part) for each part of each sequence.
template <class Body>
void each_sequence(Step& step, int parts, bool worthwhile, const Body& body) {
    for (int row = 0; row < step.rows; row++) {
        if (!step.tokens[row].state_after)
            return void(step.error = "a token has no room for its recurrent state");
    }
    int starts[MOST_ROWS + 1];
    const int runs = step.find_runs(starts);
    // Sequences differ in length, so each thread's share has parts of all.
    step.each(runs * parts, worthwhile,
              [&](int item, int) { body(starts[item % runs], starts[item % runs + 1], item / runs); });
}

void run(const Convolve& op, Step& step) {
    constexpr int PART = 512;
    const int channels = int(op.channels), pitch = round_up(channels, 16), taps = int(op.taps);
    const auto convolve = [&](int first, int end, int part) {
        const int start = part * PART, count = min(PART, pitch - start), left = channels - start;
        const float* weights = op.weights + start;
        const Activation activation = op.activation;
        for (int row = first; row < end; row++) {
            const char* before = step.tokens[row].state_before;
            float *x = op.x[row] + start, sums[PART];
            float* kept = reinterpret_cast<float*>(step.tokens[row].state_after + op.offset) + start;
            const float* past = before ? reinterpret_cast<const float*>(before + op.offset) + start : nullptr;
            for (int tap = 0; tap < taps; tap++) {
                const float* values = tap == taps - 1 ? x : past ? past + tap * pitch : nullptr;
                const float *own = weights + tap * channels, *so_far = tap ? sums : weights + taps * channels;
                for (int at = 0; at < count; at += LANES) {
                    const Floats value = values ? load_some(values + at, left - at) : Floats{};
                    store(sums + at,
                          fma(value, load_some(own + at, left - at), load_some(so_far + at, left - at)));
                    if (tap) store(kept + (tap - 1) * pitch + at, value);
                }
            }
            for (int at = 0; at < count; at += LANES)
                store_some(x + at, activate(activation, widen(sums + at)), left - at);
        }
    };
    each_sequence(step, ceil_div(channels, PART), step.rows * channels > 4096, convolve);
}

// log(1 + e^x), with log(1 + u) as the series of 2 atanh(u / (2 + u)).
Floats softplus(Floats x) {
    const Floats u = exp(-magnitude(x)), z = u / (2.f + u);
    Floats series = {};
    KV_UNROLL for (int odd = 15; odd > 0; odd -= 2) series = fma(series, z * z, splat(2.f / float(odd)));
    return fma(series, z, larger(x, Floats{}));
}

void run(const Delta& op, Step& step) {
    constexpr int V = min(COLUMNS / LANES, 4);
    const int size = int(op.key_size), values = int(op.value_size), strips = ceil_div(values, COLUMNS);
    const size_t strip_bytes = size * COLUMNS * sizeof(float);
    each_sequence(step, int(op.heads) * strips, true, [&](int first, int end, int part) {
        const int head = part / strips, start = part % strips * COLUMNS;
        const size_t offset = op.offset + part * strip_bytes;
        const Floats speed = exp(splat(op.log_decays[head]));
        for (int row = first; row < end; row++) {
            const Token& token = step.tokens[row];
            float* state = reinterpret_cast<float*>(token.state_after + offset);
            const float* old =
                token.state_before ? reinterpret_cast<const float*>(token.state_before + offset) : state;
            if (!token.state_before) __builtin_memset(state, 0, strip_bytes);
            const float *query = op.queries[row] + op.key_heads[head] * size,
                        *key = op.keys[row] + op.key_heads[head] * size;
            const Floats rate = sigmoid(splat(op.controls[row][head]));
            const Floats decay =
                exp(-speed * softplus(splat(op.controls[row][op.heads + head] + op.step_biases[head])));
            for (int column = 0; column < COLUMNS; column += V * LANES) {
                // One pass recalls with the key and the query. The query's share of the update is added
                // after.
                Floats recalled[V] = {}, read[V] = {}, overlap = {};
                for (int k = 0; k < size; k++) {
                    overlap = fma(splat(key[k]), splat(query[k]), overlap);
                    KV_EACH (v, V) {
                        const Floats entry = widen(old + k * COLUMNS + column + v * LANES);
                        recalled[v] = fma(entry, splat(key[k]), recalled[v]);
                        read[v] = fma(entry, splat(query[k]), read[v]);
                    }
                }
                Floats change[V];
                KV_EACH (v, V) {
                    const int at = start + column + v * LANES;
                    change[v] =
                        (load_some(op.values[row] + head * values + at, values - at) - recalled[v] * decay) *
                        rate;
                    store_some(op.y[row] + head * values + at, fma(change[v], overlap, read[v] * decay),
                               values - at);
                }
                for (int k = 0; k < size; k++) {
                    const Floats weight = splat(key[k]);
                    KV_EACH (v, V) {
                        const int at = k * COLUMNS + column + v * LANES;
                        store(state + at, fma(change[v], weight, widen(old + at) * decay));
                    }
                }
            }
        }
    });
}

}  // namespace

KV_KERNEL(Convolve)
KV_KERNEL(Delta)
