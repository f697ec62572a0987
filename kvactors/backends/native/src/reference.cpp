#include "reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

namespace kvactors::reference {
namespace {

constexpr float LOWEST = std::numeric_limits<float>::lowest();

template <class T>
T read(const uint8_t* array, size_t index) {
    T value;
    std::memcpy(&value, array + index * sizeof value, sizeof value);
    return value;
}

// Adds the second half to the first until one number is left.
float halving_sum(std::vector<float> terms) {
    for (size_t half = terms.size() / 2; half; half /= 2) {
        for (size_t i = 0; i < half; i++) terms[i] += terms[i + half];
    }
    return terms[0];
}

float exponential(float x) {
    if (x < -60) return 0;
    const float twos = std::fma(x, 1.44269504f, 0x1.8p23f) - 0x1.8p23f,
                rest = std::fma(twos, -0.69314718f, x);
    float series = 1.f / 720;
    for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = std::fma(series, rest, term);
    return std::ldexp(series, int(twos));
}

float activate(const Linear& op, float x) {
    const float small = exponential(-std::abs(op.gelu ? x * std::fma(x * x, GELU_CUBIC, GELU_LINEAR) : x));
    return (x < 0 ? x * small : x) / (small + 1);
}

float inverse_rms(const float* x, int count, float epsilon) {
    std::vector<float> sums(16);
    for (int i = 0; i < count; i++) sums[i % 16] = std::fma(x[i], x[i], sums[i % 16]);
    return 1 / std::sqrt(halving_sum(sums) / float(count) + epsilon);
}

struct Group {
    int activations[GROUP];
    float scale;
};

std::vector<Group> quantize(const Linear& op, const float* x) {
    const float factor = op.gain ? inverse_rms(x, op.inputs, op.epsilon) : 1,
                limit = float(op.activation_limit());
    std::vector<Group> groups(op.groups());
    for (int group = 0; group < op.groups(); group++) {
        float values[GROUP] = {}, largest = 1e-30f;
        for (int i = 0, input = group * GROUP; i < GROUP && input < op.inputs; i++, input++) {
            values[i] = op.gain ? x[input] * op.gain[input] : x[input];
            largest = std::max(largest, std::abs(values[i]));
        }
        for (int i = 0; i < GROUP; i++)
            groups[group].activations[i] = int(std::rint(values[i] * (limit / largest)));
        groups[group].scale = largest / limit * factor;
    }
    return groups;
}

float product(const Linear& op, const std::vector<Group>& groups, int panel, int column) {
    const uint8_t* header = op.matrix + panel * op.panel_bytes();
    const uint8_t* block = header + Linear::HEADER_BYTES;
    float result = 0;
    for (const Group& group : groups) {
        int dot = 0, sum = 0;
        for (int i = 0; i < GROUP; i++) {
            const int step = i % 16, line = op.weight_bits == 8 ? step : step / 2;
            const int byte = block[(line * PANEL + column) * 4 + i / 16];
            dot += group.activations[i] * (op.weight_bits == 8 ? byte - 128
                                           : step % 2          ? byte >> 4
                                                               : byte & 15);
            sum += group.activations[i];
        }
        if (op.weight_bits == 8) {
            result = std::fma(float(dot), group.scale, result);
        } else {
            const float scale = read<Float16>(block + GROUP * PANEL / 2, column);
            const float zero = read<Float16>(block + GROUP * PANEL / 2, PANEL + column);
            result = std::fma(std::fma(zero, float(-sum), float(dot)), group.scale * scale, result);
        }
        block += Linear::block_bytes(op.weight_bits);
    }
    return std::fma(result, read<float>(header, column), read<float>(header, PANEL + column));
}

const float* head_of(const Attention& op, int row, int head) {
    return op.qkv + (size_t(row) * (op.heads + 2 * op.kv_heads) + head) * op.head_size;
}

std::vector<float> rotated_head(const Attention& op, int row, int head) {
    std::vector<float> x(head_of(op, row, head), head_of(op, row, head + 1));
    if (op.gains) {
        const float factor = inverse_rms(x.data(), op.head_size, op.epsilon);
        for (int i = 0; i < op.head_size; i++)
            x[i] = x[i] * factor * op.gains[(head >= op.heads) * op.head_size + i];
    }
    for (int i = 0, half = op.rotated / 2; i < half; i++) {
        const float a = x[i], b = x[half + i];
        const float cos = op.rope[row * op.rotated + i], sin = op.rope[row * op.rotated + half + i];
        x[i] = a * cos - b * sin;
        x[half + i] = b * cos + a * sin;
    }
    return x;
}

// One sequence's keys and values for one KV head.
template <class KV>
struct Sequence {
    const Attention& op;
    Place place;
    int kv_head;

    KV* block(int position) const {
        return static_cast<KV*>(op.cache) + op.block_at(place, position / PAGE, kv_head);
    }
    KV& key(int position, int i) const { return block(position)[i * PAGE + position % PAGE]; }
    KV& value(int position, int i) const {
        return block(position)[op.head_size * PAGE + position % PAGE * op.value_width() + i];
    }
};

struct Split {
    float largest = LOWEST, sum = 0;
    std::vector<float> weighted;
};

template <class KV>
void attend_page(const Sequence<KV>& sequence, const std::vector<float>& query, int first, int end,
                 Split& split) {
    const int size = sequence.op.head_size;
    std::vector<float> scores(PAGE, LOWEST);
    for (int at = first; at < end; at++) {
        float dot = 0;
        for (int i = 0; i < size; i++)
            dot = std::fma(query[i] * sequence.op.scale, float(sequence.key(at, i)), dot);
        scores[at % PAGE] = dot;
    }
    const float largest = std::max(split.largest, *std::max_element(scores.begin(), scores.end()));
    const float shrink = exponential(split.largest - largest);
    for (float& score : scores) score = exponential(score - largest);
    split.largest = largest;
    split.sum = split.sum * shrink + halving_sum(scores);
    for (int i = 0; i < size; i++) {
        float& sum = split.weighted[i];
        sum *= shrink;
        for (int at = first; at < end; at++)
            sum = std::fma(scores[at % PAGE], float(sequence.value(at, i)), sum);
    }
}

template <class KV>
void attend(const Attention& op, int row, int head) {
    const Place place = op.places[row];
    const Sequence<KV> sequence{op, place, head / (op.heads / op.kv_heads)};
    const std::vector<float> query = rotated_head(op, row, head);
    std::vector<Split> splits(SPLITS, {LOWEST, 0, std::vector<float>(op.head_size)});
    for (int first = op.first_seen(place), end; first <= place.position; first = end) {
        end = std::min((first / PAGE + 1) * PAGE, place.position + 1);
        attend_page(sequence, query, first, end, splits[first / PAGE / SEGMENT % SPLITS]);
    }
    float largest = LOWEST;
    for (const Split& split : splits) largest = std::max(largest, split.largest);
    for (int i = 0; i < op.head_size; i++) {
        float sum = 0, weighted = 0;
        for (const Split& split : splits) {
            sum += exponential(split.largest - largest) * split.sum;
            weighted += exponential(split.largest - largest) * split.weighted[i];
        }
        op.y[(size_t(row) * op.heads + head) * op.head_size + i] = weighted * (1 / sum);
    }
}

template <class KV>
void write_and_attend(const Attention& op) {
    for (int row = 0; row < op.rows; row++) {
        for (int kv_head = 0; kv_head < op.kv_heads; kv_head++) {
            const Sequence<KV> sequence{op, op.places[row], kv_head};
            const std::vector<float> key = rotated_head(op, row, op.heads + kv_head);
            const float* value = head_of(op, row, op.heads + op.kv_heads + kv_head);
            for (int i = 0; i < op.value_width(); i++) {
                if (i < op.head_size) sequence.key(sequence.place.position, i) = KV(key[i]);
                sequence.value(sequence.place.position, i) = KV(i < op.head_size ? value[i] : 0);
            }
        }
    }
    for (int row = 0; row < op.queries; row++) {
        for (int head = 0; head < op.heads; head++) attend<KV>(op, row, head);
    }
}

}  // namespace

void run(const Linear& op) {
    for (int row = 0; row < op.rows; row++) {
        const std::vector<Group> groups = quantize(op, op.x + size_t(row) * op.inputs);
        float* y = op.y + size_t(row) * op.outputs;
        for (int output = 0; output < op.outputs; output++) {
            const int panel = output / op.panel_outputs(), column = output % op.panel_outputs();
            y[output] = product(op, groups, panel, column);
            if (op.gated)
                y[output] = activate(op, y[output]) * product(op, groups, panel, PANEL / 2 + column);
        }
        const float factor = inverse_rms(y, op.outputs, op.post_epsilon);
        for (int output = 0; output < op.outputs; output++) {
            if (op.post_gain) y[output] = y[output] * factor * op.post_gain[output];
            if (op.residual) y[output] += op.residual[size_t(row) * op.outputs + output];
        }
    }
}

void run(const Attention& op) { op.half ? write_and_attend<Float16>(op) : write_and_attend<float>(op); }

}  // namespace kvactors::reference
