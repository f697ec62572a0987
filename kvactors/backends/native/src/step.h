// What every kernel sees of a step: its tokens, the threads and scratch memory.
//
// A program is a list of operations. Each is a struct of 8-byte fields, which operations.py mirrors, and a
// kernel that runs it. A row's result depends on that row and its own past alone, and every floating-point
// sum has one fixed order. So batching, chunking, threads and the instruction set cannot change a bit.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define KV_EXPORT extern "C" __declspec(dllexport)
#else
#define KV_EXPORT extern "C" __attribute__((visibility("default")))
#endif

// The exported name of something that is compiled for each instruction set.
#define KV_NAME(name) KV_JOIN(name, KV_ISA)
#define KV_JOIN(name, isa) KV_PASTE(name, isa)
#define KV_PASTE(name, isa) kv_##name##_##isa

// Exports `run(const Operation&, Step&)`. Called with no operation, it tells the struct's size.
#define KV_KERNEL(Operation)                                           \
    KV_EXPORT int64_t KV_NAME(Operation)(const void* op, Step* step) { \
        if (op) run(*static_cast<const Operation*>(op), *step);        \
        return sizeof(Operation);                                      \
    }

constexpr int PAGE = 32;         // Tokens in a page of the KV cache.
constexpr int MOST_ROWS = 1024;  // In one step.

struct Token {
    int64_t id, position;
    int64_t wanted;  // Whether it needs logits.
    // Where its sequence's pages start in Step::tables, and where its window's. A sequence's tokens are
    // neighbours, in order, and have a `table` of their own.
    int64_t table, window_table;
    const char* state_before;  // The recurrent state that it starts from, or null for zeros.
    char* state_after;         // This may be `state_before`.
};

// A matrix of floats with a row for each token.
struct Rows {
    float* data;
    int64_t pitch;
    __attribute__((always_inline)) float* operator[](int64_t row) const { return data + row * pitch; }
};

// Whether to prefetch what is read once as non-temporal. AMD's cores then keep it out of L3, at full speed.
// Intel's would skip L2, and with it the prefetcher that they need to stream.
extern const bool STREAMS_PAST_CACHES;

struct Pool;
using Task = void (*)(const void* body, int item, int thread);
void run_in_parallel(Pool* pool, int count, Task task, const void* body);
char* reserve_scratch(Pool* pool, size_t bytes);

struct Step {
    Token* tokens;
    int64_t rows;
    const int64_t* tables;
    int64_t table_entries;
    double watchdog;  // In seconds.
    Pool* pool;
    int64_t threads;
    const char* error;  // A kernel sets this to end the step.

    // Calls body(item, thread) for each item, on all threads if that is `worthwhile`, and waits for them.
    template <class Body>
    void each(int count, bool worthwhile, const Body& body) const {
        if (worthwhile && count > 1 && threads > 1) {
            const Task task = [](const void* it, int item, int thread) {
                (*static_cast<const Body*>(it))(item, thread);
            };
            return run_in_parallel(pool, count, task, &body);
        }
        for (int item = 0; item < count; item++) body(item, 0);
    }

    // Calls body(row) for each row. `width` tells how many values that takes.
    template <class Body>
    void each_row(int64_t width, const Body& body) const {
        each(int(rows), rows > 2 && rows * width > 8192, [&](int row, int) { body(row); });
    }

    // Memory that is aligned to 64 bytes and lasts until the next call. Null after an error.
    __attribute__((always_inline)) char* scratch(size_t bytes) {
        char* memory = reserve_scratch(pool, bytes);
        if (!memory) error = "there is no memory for a step's scratch space";
        return memory;
    }

    // Splits the rows at each new sequence, and at each multiple of `period` positions. Returns the count of
    // runs, and leaves one more entry than that in `starts`.
    __attribute__((always_inline)) int find_runs(int* starts, int64_t period = INT64_MAX) const {
        int count = 0;
        for (int row = 0; row < rows; row++) {
            if (!row || tokens[row].table != tokens[row - 1].table || tokens[row].position % period == 0) {
                starts[count++] = row;
            }
        }
        starts[count] = int(rows);
        return count;
    }
};
