// Compares one vector path with the reference, bit for bit, on awkward sizes and several thread counts.
// Prints a hash of all results, which must be the same on every path.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "reference.h"

using namespace kvactors;
using reference::Float16;

namespace {

std::mt19937 generator(1);
uint64_t hash = 0;

// The standard's distributions differ between libraries, and the hash must not.
int below(int limit) { return int(generator() % limit); }
int one_of(std::initializer_list<int> choices) { return choices.begin()[below(int(choices.size()))]; }
float uniform() { return float(below(20001) - 10000) / 10000; }

std::vector<float> floats(size_t count, float scale = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = uniform() * scale;
    return values;
}

void on_threads(int count, const std::function<void(int)>& task) {
    std::vector<std::thread> threads;
    for (int i = 0; i < count; i++) threads.emplace_back(task, i);
    for (std::thread& thread : threads) thread.join();
}

void require(bool condition, const std::string& what) {
    if (condition) return;
    std::fprintf(stderr, "FAILED: %s\n", what.c_str());
    std::exit(1);
}

template <class T>
void require_same(const std::vector<T>& found, const std::vector<T>& expected, const std::string& what) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(found.data());
    const size_t size = found.size() * sizeof(T);
    require(size == 0 || std::memcmp(bytes, expected.data(), size) == 0,
            what + " differs from the reference");
    for (size_t i = 0; i < size; i++) hash = (hash ^ bytes[i]) * 0x100000001B3;
}

// `extreme` makes every code the largest, which is where an integer would overflow.
std::vector<uint8_t> random_matrix(const Linear& op, bool extreme) {
    std::vector<uint8_t> matrix(op.panels() * op.panel_bytes());
    for (uint8_t& byte : matrix) byte = extreme ? 255 : uint8_t(below(256));
    for (int panel = 0; panel < op.panels(); panel++) {
        uint8_t* header = matrix.data() + panel * op.panel_bytes();
        std::memcpy(header, floats(2 * PANEL, 0.01f).data(), Linear::HEADER_BYTES);
        for (int group = 1; op.weight_bits == 4 && group <= op.groups(); group++) {
            Float16 tail[2 * PANEL];
            for (int i = 0; i < 2 * PANEL; i++) tail[i] = Float16(i < PANEL ? uniform() : float(below(16)));
            std::memcpy(header + Linear::HEADER_BYTES + group * Linear::block_bytes(4) - sizeof tail, tail,
                        sizeof tail);
        }
    }
    return matrix;
}

void compare_linear(int trial) {
    Linear op;
    op.inputs = one_of({1, 17, 64, 100, 128, 333});
    op.outputs = one_of({1, 15, 32, 47, 130});
    op.rows = trial % 24 < 20 ? trial % 24 : one_of({33, 64, 65, 131});
    op.weight_bits = one_of({4, 8});
    op.activation_bits = one_of({8, 16});
    op.gated = below(2);
    op.gelu = below(2);
    op.epsilon = 1e-5f;
    op.post_epsilon = 1e-3f;
    const bool extreme = below(6) == 0;
    const std::vector<uint8_t> matrix = random_matrix(op, extreme);
    const std::vector<float> gain = floats(op.inputs), residual = floats(op.rows * op.outputs);
    const std::vector<float> post_gain = floats(op.outputs);
    std::vector<float> x = floats(op.rows * op.inputs, float(one_of({1, 1000})));
    if (extreme) std::fill(x.begin(), x.end(), float(one_of({-1, 1})));
    if (op.rows > 2) std::fill_n(x.begin(), op.inputs, 0.f);
    op.matrix = matrix.data();
    op.x = x.data();
    op.gain = below(2) && !extreme ? gain.data() : nullptr;
    op.post_gain = below(3) ? nullptr : post_gain.data();
    op.residual = below(2) ? residual.data() : nullptr;

    std::vector<float> expected(residual.size()), found;
    op.y = expected.data();
    reference::run(op);
    for (int threads : {1, 3}) {
        found.assign(expected.size(), -1);
        op.y = found.data();
        run(op, {threads, on_threads});
        require_same(found, expected, "linear " + std::to_string(trial));
    }
    if (op.rows < 2) return;
    x[op.inputs + below(op.inputs)] = std::numeric_limits<float>::quiet_NaN();
    run(op, {1, on_threads});
    for (size_t i = 0; i < found.size(); i++) {
        require(i / op.outputs == 1 ? std::isnan(found[i]) : found[i] == expected[i],
                "a NaN keeps to its row");
    }
}

// Sequences that share parts of one trunk, each with new rows at its end, in shuffled order.
struct Crowd {
    std::vector<int32_t> tables;
    std::vector<Place> places;
    int pages;

    explicit Crowd(int trunk) : pages(trunk) {
        for (int left = one_of({1, 2, 5, 12}); left; left--) {
            const int shared = below(2) ? trunk : below(trunk + 1), start = shared * PAGE + below(50);
            const int end = start + (trunk > 3 ? one_of({1, 1, 3}) : one_of({1, 4, 40})),
                      table = int(tables.size());
            for (int index = 0; index < ceil_div(end, PAGE); index++)
                tables.push_back(index < shared ? index : pages++);
            for (int position = start; position < end; position++) places.push_back({position, table});
        }
        for (size_t i = 1; i < places.size(); i++) std::swap(places[i], places[below(int(i) + 1)]);
    }
};

template <class KV>
void compare_attention(int trial) {
    Attention op;
    op.kv_heads = one_of({1, 2});
    op.heads = op.kv_heads * one_of({1, 3, 4, 7});
    op.head_size = one_of({2, 20, 32, 48, 64, 80});
    op.rotated = below(3) ? op.head_size : below(op.head_size / 2) * 2;
    op.window = one_of({0, 0, 1, 9, 70, 300});
    op.scale = float(one_of({1, 40})) / 8;
    op.epsilon = 1e-6f;
    op.half = sizeof(KV) == 2;
    op.layers = 2;
    op.layer = below(2);
    Crowd crowd(trial % 6 ? below(4) : one_of({9, 35}));
    op.pages = crowd.pages;
    op.tables = crowd.tables.data();
    op.table_entries = int(crowd.tables.size());
    op.places = crowd.places.data();
    op.rows = int(crowd.places.size());
    op.queries = below(3) ? op.rows : below(op.rows + 1);
    const std::vector<float> gains = floats(2 * op.head_size), rope = floats(op.rows * op.rotated);
    const std::vector<float> qkv = floats(op.rows * (op.heads + 2 * op.kv_heads) * op.head_size);
    op.gains = below(2) ? gains.data() : nullptr;
    op.rope = rope.data();
    op.qkv = qkv.data();

    // What no row may see is NaN, as a page that another sequence left behind might be.
    std::vector<KV> before(op.pages * op.layers * op.kv_heads * op.block_size(), KV(std::nanf("")));
    std::vector<int> filled(op.pages);
    for (const Place place : crowd.places) {
        for (int at = 0; at < place.position; at++) {
            if (int& count = filled[op.tables[place.table + at / PAGE]]; count == at % PAGE) {
                count++;
                for (int head = 0; head < op.kv_heads; head++) {
                    KV* block = before.data() + op.block_at(place, at / PAGE, head);
                    for (int i = 0; i < op.head_size; i++) {
                        block[i * PAGE + at % PAGE] = KV(uniform());
                        block[op.head_size * PAGE + at % PAGE * op.value_width() + i] = KV(uniform());
                    }
                }
            }
        }
    }
    std::vector<KV> expected_cache = before, cache;
    std::vector<float> expected(op.queries * op.heads * op.head_size), found;
    op.cache = expected_cache.data();
    op.y = expected.data();
    reference::run(op);
    require(std::all_of(expected.begin(), expected.end(), [](float y) { return std::isfinite(y); }),
            "finite");
    for (int threads : {1, 3}) {
        cache = before;
        found.assign(expected.size(), -1);
        op.cache = cache.data();
        op.y = found.data();
        run(op, {threads, on_threads});
        require_same(found, expected, "attention " + std::to_string(trial));
        require_same(cache, expected_cache, "the cache of attention " + std::to_string(trial));
    }

    Place& place = crowd.places[below(op.rows)];
    int32_t* const fields[] = {&place.position, &place.table,
                               &crowd.tables[place.table + place.position / PAGE]};
    for (int32_t* field : fields) {
        const int32_t edge = field == fields[0]   ? op.table_entries * PAGE
                             : field == fields[1] ? op.table_entries
                                                  : op.pages;
        for (int32_t wrong :
             {-1, edge, std::numeric_limits<int32_t>::max(), std::numeric_limits<int32_t>::min()}) {
            std::swap(*field, wrong);
            try {
                run(op, {1, on_threads});
                require(false, "a block table that leads outside the cache is refused");
            } catch (const std::out_of_range&) {
            }
            std::swap(*field, wrong);
        }
    }
    require_same(cache, expected_cache, "the cache after refusals");
}

}  // namespace

int main() {
    for (int trial = 0; trial < 240; trial++) compare_linear(trial);
    for (int trial = 0; trial < 60; trial++)
        below(3) ? compare_attention<Float16>(trial) : compare_attention<float>(trial);
    std::printf("%016llx\n", static_cast<unsigned long long>(hash));
}
