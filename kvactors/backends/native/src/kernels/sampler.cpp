// The sampler's arithmetic, over one row of logits. sampling/sampler.py calls these while it holds the GIL.
//
// Sampling is Gumbel-max: the draw is the token with the largest weight / noise, where the noise is
// exponentially distributed and keyed by the token's id. Sums have a fixed order and the logarithm is our
// own, so every instruction set draws the same token.
#include "../step.h"
#include "../vector.h"

namespace {

constexpr float NEVER = -__builtin_inff();
constexpr int GROUP = 64;  // This many scores are passed over together if none of them matters.

// A token whose logit the options change. A penalty shrinks a positive logit and stretches a negative one.
struct Adjustment {
    double id, penalty, shift;
};

struct Rules {
    double temperature, top_p, min_p;
    int64_t top_k;
    const Adjustment* adjustments;
    int64_t adjusted;
};

// The lanes past the end of the row read as NEVER.
KV_INLINE Floats scores_at(const float* scores, int at, int size) {
    if (__builtin_expect(at + LANES <= size, 1)) return widen(scores + at);
    return lane_numbers() < size - at ? load_some(scores + at, size - at) : splat(NEVER);
}

KV_INLINE Floats group_maxima(const float* scores, int at, int size) {
    Floats most = scores_at(scores, at, size);
    KV_UNROLL for (int i = LANES; i < GROUP; i += LANES) most = larger(scores_at(scores, at + i, size), most);
    return most;
}

// The first of the largest scores.
int argmax(const float* scores, int size) {
    float best = NEVER;
    int found = 0;
    for (int at = 0; at < size; at += GROUP) {
        if (const float most = largest(group_maxima(scores, at, size)); most > best) best = most, found = at;
    }
    while (found + 1 < size && scores[found] != best) found++;
    return found;
}

// Leaves in `ids` the `count` likeliest tokens, in no order. Of equal scores, the lower id is the likelier.
void select_top(const float* scores, int size, int count, int32_t* ids) {
    const auto worse = [&](int a, int b) {
        return scores[a] < scores[b] || (scores[a] == scores[b] && a > b);
    };
    const auto sink = [&](int at, int id) {  // `ids` is a heap, with the least likely on top.
        for (int child; (child = 2 * at + 1) < count; at = child) {
            child += child + 1 < count && worse(ids[child + 1], ids[child]);
            if (!worse(ids[child], id)) break;
            ids[at] = ids[child];
        }
        ids[at] = id;
    };
    for (int id = count - 1; id >= 0; id--) sink(id, id);
    for (int at = count; count && at < size; at += GROUP) {
        if (!(largest(group_maxima(scores, at, size)) > scores[ids[0]])) continue;
        for (int id = at; id < min(at + GROUP, size); id++) {
            if (scores[id] > scores[ids[0]]) sink(0, id);
        }
    }
}

// The sum of term(at) over a row. Short runs are summed as floats and then added as doubles, so that a long
// tail of small terms is not rounded away.
template <class Term>
KV_INLINE double total(int size, Term term) {
    double sum = 0;
    for (int start = 0; start < size; start += 1024) {
        Series run;
        for (int at = start; at < min(start + 1024, size); at += 16) {
            KV_EACH (i, Series::PARTS) run.parts[i] += term(at + i * LANES);
        }
        sum += run.sum();
    }
    return sum;
}

// For a positive, normal x: log(m 2^e) = e log 2 + 2 atanh((m - 1) / (m + 1)), with m within √2 of 1.
double logarithm(double x) {
    int64_t bits;
    __builtin_memcpy(&bits, &x, sizeof x);
    const int64_t exponent = (bits - 0x3FE6A09E667F3BCD) >> 52;
    bits -= exponent * (int64_t(1) << 52);
    __builtin_memcpy(&x, &bits, sizeof x);
    const double z = (x - 1) / (x + 1);
    double series = 0;
    for (int power = 15; power > 0; power -= 2) series = series * z * z + 1.0 / power;
    return double(exponent) * 0.6931471805599453 + 2 * z * series;
}

template <class Word>
KV_INLINE Word random_bits(Word id, uint64_t key) {
    Word x = (id + 1u) * 0x9E3779B9u;
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    x = (x ^ x >> 16 ^ uint32_t(key)) * 0x85EBCA6Bu;
    x = ((x ^ x >> 15) + uint32_t(key >> 32)) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

uint64_t splitmix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

// The entry with the largest weight / noise, of `favourite` and those that weigh more than `floor`.
// `weights` and `ids` are padded to a whole GROUP. Without `ids`, an entry's index is its token.
int race(const float* weights, const int32_t* ids, int size, int favourite, float floor, uint64_t key) {
    const auto bits = [&](int at) { return random_bits(uint32_t(ids ? ids[at] : at), key); };
    const auto ratio = [&](int at) { return weights[at] / -logarithm(1 - (bits(at) + 0.5) * 0x1p-32); };
    int winner = favourite;
    double lead = ratio(winner);
    for (int at = 0; at < size; at += GROUP) {
        // The noise is at least its bits taken as a fraction, which spares nearly all tokens the logarithm.
        const float bar = float(lead * 0x1.fcp-25);
        Floats margin = {};
        KV_UNROLL for (int i = at; i < at + GROUP; i += LANES) {
            const Words id = ids ? load<Words>(ids + i) : Words(lane_numbers() + i);
            const Floats needed = larger(to_floats(random_bits(id, key) >> 8) * bar, splat(floor));
            margin = larger(widen(weights + i) - needed, margin);
        }
        if (!(largest(margin) > 0)) continue;
        for (int i = at; i < min(at + GROUP, size); i++) {
            if (weights[i] <= floor || weights[i] <= float(bits(i) >> 8) * bar) continue;
            if (const double own = ratio(i); own > lead) lead = own, winner = i;
        }
    }
    return winner;
}

// Copies the logits to `scores`, with the options' changes, and NEVER for each token whose bit is not set.
void adjust(const Rules& rules, const float* logits, int size, const uint8_t* allowed, int bytes,
            float* scores) {
    __builtin_memcpy(scores, logits, size * sizeof(float));
    for (const Adjustment* each = rules.adjustments; each < rules.adjustments + rules.adjusted; each++) {
        if (each->id < 0 || each->id >= size) continue;  // A draft model's vocabulary may be the narrower.
        float& score = scores[int(each->id)];
        const double changed = (score > 0 ? score / each->penalty : score * each->penalty) + each->shift;
        score = changed > -1e30 ? float(changed < 1e30 ? changed : 1e30) : NEVER;
    }
    for (int at = 0; allowed && at < size; at += LANES) {
        const int byte = at / 8;
        const uint32_t word =
            (byte < bytes ? allowed[byte] : 0) | (byte + 1 < bytes ? allowed[byte + 1] << 8 : 0);
        const Words bit = splat(word >> at % 8) >> Words(lane_numbers()) & 1u;
        store(scores + at, bit != 0u ? widen(scores + at) : splat(NEVER));
    }
}

}  // namespace

// Returns the token, or -1 if all are ruled out. `scratch` has room for 3 (size + GROUP) floats.
KV_EXPORT int KV_NAME(draw)(const Rules* rules, const float* scores, int size, const uint8_t* allowed,
                            int bytes, uint64_t seed, uint64_t position, float* scratch) {
    float* weights = scratch + size + GROUP;
    int32_t* ids = nullptr;
    if (allowed || rules->adjusted) adjust(*rules, scores, size, allowed, bytes, scratch), scores = scratch;
    int favourite = argmax(scores, size);
    const float best = scores[favourite];
    if (!(best > NEVER)) return -1;
    if (rules->temperature < 1e-5 || rules->top_k == 1) return favourite;

    if (0 < rules->top_k && rules->top_k < size) {
        ids = reinterpret_cast<int32_t*>(weights + size + GROUP);
        select_top(scores, size, int(rules->top_k), ids);
        size = int(rules->top_k);
        for (int i = 0; i < size; i++) weights[i] = scores[ids[i]];
        scores = weights, favourite = argmax(scores, size);
    }
    const float coldness = rules->temperature < 1e30 ? float(1 / rules->temperature) : 1e-30f;
    const double mass = total(round_up(size, GROUP), [&](int at) KV_LAMBDA {
        const Floats weight = exp((scores_at(scores, at, size) - best) * coldness);
        return store(weights + at, weight), weight;
    });

    // A winner outside the nucleus rules out itself and all that are less likely, so top-p needs no sort.
    const uint64_t key = splitmix(splitmix(seed) + position);
    for (float floor = float(rules->min_p) * (1 - 0x1p-23f);;) {
        const int winner = race(weights, ids, size, favourite, floor, key);
        floor = weights[winner];
        const auto likelier = [&](int at) KV_LAMBDA {
            const Floats weight = widen(weights + at);
            return weight > floor ? weight : Floats{};
        };
        if (rules->top_p == 1 || floor >= weights[favourite] || total(size, likelier) < rules->top_p * mass) {
            return ids ? ids[winner] : winner;
        }
    }
}

// Leaves the logarithm of the softmax's denominator and the entropy in `sums`, and the likeliest in `top`.
KV_EXPORT void KV_NAME(summarise)(const float* logits, int size, double* sums, int32_t* top, int count) {
    const float best = logits[argmax(logits, size)];
    Floats
        gaps[1024 / LANES];  // Each term's weight times its distance from the best, for one run of `total`.
    double mass = 0, spread = 0;
    for (int start = 0; start < size; start += 1024) {
        const int run = min(1024, size - start);
        mass += total(run, [&](int at) KV_LAMBDA {
            const Floats gap = larger(scores_at(logits, start + at, size) - best, splat(-100.f)),
                         weight = exp(gap);
            return gaps[at / LANES] = weight * gap, weight;
        });
        spread += total(run, [&](int at) KV_LAMBDA { return gaps[at / LANES]; });
    }
    sums[0] = best + logarithm(mass), sums[1] = logarithm(mass) - spread / mass;
    select_top(logits, size, count, top);
}

// Returns the first row from `row` on that has a NaN or whose largest value is infinite, or else `rows`.
KV_EXPORT int KV_NAME(find_spoilt)(const float* logits, int row, int rows, int size) {
    for (; row < rows; row++) {
        Ints spoilt = {}, finite = {};
        for (int at = 0; at < size; at += LANES) {
            const Floats x = scores_at(logits + int64_t(row) * size, at, size);
            spoilt |= ~(x < -NEVER), finite |= x > NEVER;
        }
        if (lane_sum(spoilt) || !lane_sum(finite)) break;
    }
    return row;
}
