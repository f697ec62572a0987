// The small operations, which work on each row by itself.
#include "../step.h"
#include "../vector.h"

namespace {

// An RMSNorm of each run of `size` channels, which is written or added to y.
struct Normalise {
    Rows x, y;
    int64_t width, size;
    const float* gain;
    double epsilon;
    int64_t adds;
};

void run(const Normalise& op, Step& step) {
    step.each_row(op.width, [&](int row) {
        for (int first = 0, size = int(op.size); first < op.width; first += size) {
            float *x = op.x[row] + first, *y = op.y[row] + first;
            const float norm = inverse_rms(x, size, float(op.epsilon));
            for (int at = 0; at < size; at += LANES) {
                const Floats value = load_some(x + at, size - at) * norm * load_some(op.gain + at, size - at);
                store_some(y + at, op.adds ? value + load_some(y + at, size - at) : value, size - at);
            }
        }
    });
}

// y = activation(gates) * x, for `runs` runs of `size` channels, whose gates lie `stride` apart.
struct Gate {
    Rows gates, x, y;
    Activation activation;
    int64_t size, runs, stride;
};

void run(const Gate& op, Step& step) {
    const int size = int(op.size);
    step.each_row(op.runs * size, [&](int row) {
        for (int run = 0; run < op.runs; run++) {
            for (int at = 0; at < size; at += LANES) {
                const Floats gate =
                    activate(op.activation, load_some(op.gates[row] + run * op.stride + at, size - at));
                const int place = run * size + at;
                store_some(op.y[row] + place, gate * load_some(op.x[row] + place, size - at), size - at);
            }
        }
    });
}

// x = factor * x, or with `caps`, factor * tanh(x / factor).
struct Scale {
    Rows x;
    int64_t width;
    double factor;
    int64_t caps;
};

void run(const Scale& op, Step& step) {
    const int width = int(op.width);
    const float factor = float(op.factor);
    step.each_row(width, [&](int row) {
        for (int at = 0; at < width; at += LANES) {
            const Floats x = load_some(op.x[row] + at, width - at);
            // Adding x - x keeps a NaN or an infinity from passing for a logit.
            const Floats y = op.caps ? 2.f * sigmoid(x * (2 / factor)) - 1.f + (x - x) : x;
            store_some(op.x[row] + at, y * factor, width - at);
        }
    });
}

// RoPE's cosines, then its sines, for each token's position.
struct Waves {
    Rows y;
    const float* frequencies;
    int64_t pairs;
    double amplitude;
};

// The C libraries' sines differ in their last bits, so these are Taylor series about a multiple of pi.
void run(const Waves& op, Step& step) {
    constexpr double PI = 3.141592653589793;
    step.each_row(16 * op.pairs, [&](int row) {
        for (int pair = 0; pair < op.pairs; pair++) {
            // The angle is rounded to f32, as in transformers.
            const double angle = float(step.tokens[row].position) * op.frequencies[pair];
            const int64_t turns = int64_t(angle * (1 / PI) + 0.5);
            const double x = angle - double(turns) * PI, amplitude = turns % 2 ? -op.amplitude : op.amplitude;
            double cos = 1, sin = 1;
            KV_UNROLL for (int n = 14; n; n -= 2) {
                cos = 1 - cos * (x * x * (1. / (n * (n - 1)))),
                sin = 1 - sin * (x * x * (1. / (n * (n + 1))));
            }
            op.y[row][pair] = float(cos * amplitude), op.y[row][op.pairs + pair] = float(sin * x * amplitude);
        }
    });
}

// Picks each row's `chosen` experts, from the best down, with ties to the first. It overwrites the scores.
struct Route {
    Rows scores, weights;
    int32_t* choices;
    int64_t experts, chosen;
    int64_t normalised;  // Whether the softmax is over the chosen alone.
};

void run(const Route& op, Step& step) {
    const int experts = int(op.experts);
    step.each_row(experts * op.chosen, [&](int row) {
        float *scores = op.scores[row], *weights = op.weights[row], top = scores[0], all = 0, picked = 0;
        for (int i = 1; i < experts; i++) top = scores[i] > top ? scores[i] : top;
        for (int at = 0; at < experts; at += LANES) {
            store_some(scores + at, exp(load_some(scores + at, experts - at) - top), experts - at);
        }
        for (int i = 0; i < experts; i++) all += scores[i];
        for (int rank = 0; rank < op.chosen; rank++) {
            int best = 0;
            for (int i = 1; i < experts; i++) best = scores[i] > scores[best] ? i : best;
            op.choices[row * op.chosen + rank] = best;
            picked += weights[rank] = scores[best], scores[best] = -1;
        }
        for (int rank = 0; rank < op.chosen; rank++) weights[rank] /= op.normalised ? picked : all;
    });
}

// Adds to each row of y its `terms` rows of x, in order, each times the activation of its weight.
struct Combine {
    Rows x, weights, y;
    int64_t width, terms;
    Activation activation;
};

void run(const Combine& op, Step& step) {
    const int width = int(op.width);
    step.each_row(width * op.terms, [&](int row) {
        for (int i = 0; i < op.terms; i++) {
            const Floats weight = activate(op.activation, splat(op.weights[row][i]));
            float *x = op.x[row * op.terms + i], *y = op.y[row];
            for (int at = 0; at < width; at += LANES) {
                store_some(y + at, fma(load_some(x + at, width - at), weight, load_some(y + at, width - at)),
                           width - at);
            }
        }
    });
}

// Moves the rows of x that need logits to its front. After the `last`, the step goes on with those tokens
// alone.
struct KeepWanted {
    Rows x;
    int64_t width, last;
};

void run(const KeepWanted& op, Step& step) {
    int kept = 0;
    for (int row = 0; row < step.rows; row++) {
        if (!step.tokens[row].wanted) continue;
        if (kept < row) __builtin_memcpy(op.x[kept], op.x[row], op.width * sizeof(float));
        if (op.last) step.tokens[kept] = step.tokens[row];
        kept++;
    }
    if (op.last) step.rows = kept;
}

}  // namespace

KV_KERNEL(Normalise)
KV_KERNEL(Gate)
KV_KERNEL(Scale)
KV_KERNEL(Waves)
KV_KERNEL(Route)
KV_KERNEL(Combine)
KV_KERNEL(KeepWanted)
