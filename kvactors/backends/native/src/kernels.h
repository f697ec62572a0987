// The two operations of a decoder step. Nothing here or behind it depends on OpenVINO.
//
// A row's result depends on that row alone, and every floating-point sum has one fixed order, which
// reference.cpp spells out. So batching, threads and the instruction set cannot change a bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace kvactors {

constexpr int GROUP = 64;  // Inputs that share an activation scale, and a scale in 4-bit weights.
constexpr int PANEL = 32;  // Outputs whose weights are stored together.
constexpr int PAGE = 32;   // Tokens in a page of the KV cache.

// Attention deals runs of SEGMENT pages out to SPLITS partial softmaxes, so that several threads can
// work on one long sequence. The deal depends on positions alone, never on the number of threads.
constexpr int SEGMENT = 8;
constexpr int SPLITS = 4;

// GELU's x (1 + tanh(u)) / 2 equals x sigmoid(2u), and 2u = x (GELU_LINEAR + GELU_CUBIC x^2).
constexpr float GELU_LINEAR = 1.59576912f, GELU_CUBIC = 0.0713548163f;

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }

struct Threads {
    int count;
    // Calls task(0) to task(count - 1), at the same time if it can, and waits for them.
    void (*run)(int count, const std::function<void(int)>& task);
};

// y = x W + bias, with an optional RMSNorm before it. A gate, another RMSNorm and a residual may follow,
// in that order.
//
// The matrix is a series of panels, written by pack.py. Each has PANEL f32 scales, PANEL f32 biases,
// and a block for each group of inputs. A block holds unsigned codes as [16 steps][PANEL][4], where
// the four of step s belong to inputs s, s + 16, s + 32 and s + 48 of the group.
// - 8 bits: a weight is (code - 128) * the panel's scale.
// - 4 bits: steps 2n and 2n + 1 are the low and high halves of one byte. PANEL f16 scales and PANEL
//   f16 zero points follow, and a weight is (code - zero point) * the block's scale.
// In a gated matrix, the first half of a panel is gate outputs and the second their up outputs.
struct Linear {
    int inputs = 0, outputs = 0;
    int weight_bits = 8, activation_bits = 16;
    bool gated = false;
    bool gelu = false;  // The gate is GELU's tanh approximation, and not SiLU.
    float epsilon = 0, post_epsilon = 0;

    const uint8_t* matrix = nullptr;
    const float* gain = nullptr;       // [inputs] of the RMSNorm before, or null.
    const float* post_gain = nullptr;  // [outputs] of the RMSNorm after, or null.

    int rows = 0;
    const float* x = nullptr;         // [rows][inputs]
    const float* residual = nullptr;  // [rows][outputs], or null.
    float* y = nullptr;               // [rows][outputs]

    static constexpr size_t HEADER_BYTES = 2 * PANEL * sizeof(float);
    static constexpr size_t block_bytes(int bits) {
        return GROUP * PANEL * bits / 8 + (bits == 4 ? 2 * PANEL * sizeof(uint16_t) : 0);
    }
    int groups() const { return ceil_div(inputs, GROUP); }
    int panel_outputs() const { return gated ? PANEL / 2 : PANEL; }
    int panels() const { return ceil_div(outputs, panel_outputs()); }
    size_t panel_bytes() const { return HEADER_BYTES + groups() * block_bytes(weight_bits); }
    // The largest quantised activation. With 16 bits, a weight's code can still be added to it.
    int activation_limit() const { return activation_bits == 8 ? 127 : 32767 - 255; }
};

// Where a row of the batch stands in its sequence.
struct Place {
    int32_t position;
    int32_t table;  // Where the sequence's block table starts in Attention::tables.
};

// Q and K norms, RoPE, the write to the KV cache, and causal attention over it.
//
// The cache is [pages][layers][kv_heads] blocks of f16 or f32. A block has keys as [head_size][PAGE],
// then values as [PAGE][value_width()].
struct Attention {
    int heads = 0, kv_heads = 0, head_size = 0;
    int rotated = 0;  // How many of a head's channels RoPE turns.
    int window = 0;   // How many positions a query sees, itself included. 0 for all.
    float scale = 1, epsilon = 0;
    const float* gains = nullptr;  // [2][head_size] of the Q and K norms, or null.

    void* cache = nullptr;
    bool half = true;
    int pages = 0, layers = 0, layer = 0;
    const int32_t* tables = nullptr;
    int table_entries = 0;

    int rows = 0;                   // All write their keys and values,
    int queries = 0;                // and this many of the first also attend.
    const Place* places = nullptr;  // [rows]
    const float* rope = nullptr;    // [rows][rotated]: cosines, then sines.
    const float* qkv = nullptr;     // [rows][heads + 2 * kv_heads][head_size]
    float* y = nullptr;             // [queries][heads][head_size]

    int value_width() const { return ceil_div(head_size, PAGE) * PAGE; }
    size_t block_size() const { return size_t{PAGE} * (head_size + value_width()); }
    // The offset, in elements, of the block that holds the `index`th page of a row's sequence.
    size_t block_at(Place place, int index, int kv_head) const {
        return ((size_t(tables[place.table + index]) * layers + layer) * kv_heads + kv_head) * block_size();
    }
    int first_seen(Place place) const {
        return window && place.position >= window ? place.position + 1 - window : 0;
    }
};

void run(const Linear& op, Threads threads);
// Throws std::out_of_range, having changed nothing, if a position or block table leads outside the cache.
void run(const Attention& op, Threads threads);

}  // namespace kvactors
