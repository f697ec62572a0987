// The thread pool, and the loop that runs a program on it.
//
// Each thread has a range of a task's items. It takes its own from the front, so that it streams through
// memory, and then those of slower threads from the back. The caller works too, and waits only for items that
// were claimed, so a helper that is asleep or has no core holds nobody up.
#include <stdlib.h>

#include "step.h"
#include "system.h"

namespace {

constexpr int MOST_THREADS = 256;
constexpr int SPINS = 512;             // A waiting thread then offers its core to others,
constexpr double IDLE_SECONDS = 1e-3;  // and after this long a helper sleeps.

template <class T>
struct alignas(128) Atomic {
    T value;
    T get() const { return __atomic_load_n(&value, __ATOMIC_SEQ_CST); }
    void set(T to) { __atomic_store_n(&value, to, __ATOMIC_RELEASE); }
    void add(T more) { __atomic_fetch_add(&value, more, __ATOMIC_SEQ_CST); }
    bool replace(T& old, T to) {
        return __atomic_compare_exchange_n(&value, &old, to, true, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE);
    }
};

char* aligned(void* memory) { return static_cast<char*>(memory) + (-uintptr_t(memory) & 127); }

struct Helper {
    Pool* pool;
    int number;
    Thread thread;
};

}  // namespace

struct Pool {
    Atomic<uint64_t> ranges[MOST_THREADS];  // The end in the high half, and the start in the low.
    Atomic<uint32_t> epoch, done, sleepers, stopping;
    Task task;
    const void* body;
    int threads;
    Helper helpers[MOST_THREADS];
    Condition alarm;
    void *allocation, *scratch;
    size_t scratch_bytes;

    void work(int me) {
        uint32_t count = 0;
        for (int i = 0; i < threads; i++) {
            Atomic<uint64_t>& range = ranges[(me + i) % threads];
            for (uint64_t left = range.get(); uint32_t(left) < left >> 32;) {
                const uint64_t rest = i ? left - (uint64_t{1} << 32) : left + 1;
                if (!range.replace(left, rest)) continue;
                task(body, int(i ? rest >> 32 : uint32_t(left)), me);
                count++, left = rest;
            }
        }
        if (count) done.add(count);
    }

    void announce() {
        epoch.add(1);
        if (sleepers.get()) alarm.lock(), alarm.wake_all(), alarm.unlock();
    }

    void await_news(uint32_t seen) {
        for (int spin = 0; spin < SPINS; spin++, relax()) {
            if (epoch.get() != seen) return;
        }
        for (const double start = seconds(); seconds() - start < IDLE_SECONDS; yield()) {
            if (epoch.get() != seen) return;
        }
        alarm.lock(), sleepers.add(1);
        while (epoch.get() == seen) alarm.wait();
        sleepers.add(-1), alarm.unlock();
    }

    static void help(void* argument) {
        const Helper& me = *static_cast<Helper*>(argument);
        swap_float_mode(IEEE_MODE);
        for (uint32_t seen = 0;;) {
            me.pool->await_news(seen);
            seen = me.pool->epoch.get();
            if (me.pool->stopping.get()) return;
            me.pool->work(me.number);
        }
    }
};

void run_in_parallel(Pool* pool, int count, Task task, const void* body) {
    pool->task = task, pool->body = body, pool->done.set(0);
    const auto start = [&](uint64_t thread) { return (count * thread + pool->threads - 1) / pool->threads; };
    for (int t = 0; t < pool->threads; t++) pool->ranges[t].set(start(t + 1) << 32 | start(t));
    pool->announce();
    pool->work(0);
    for (int spins = SPINS; pool->done.get() < uint32_t(count);) spins ? (spins--, relax()) : yield();
}

char* reserve_scratch(Pool* pool, size_t bytes) {
    if (bytes >= pool->scratch_bytes) {
        free(pool->scratch);
        pool->scratch = malloc(2 * bytes + 256);
        pool->scratch_bytes = pool->scratch ? 2 * bytes + 1 : 0;
    }
    return aligned(pool->scratch);
}

// A pool has fewer threads if the system refuses some. One thread at a time may use it.
KV_EXPORT Pool* kv_start_pool(int64_t threads) {
    void* allocation = calloc(1, sizeof(Pool) + 128);
    if (!allocation) return nullptr;
    Pool* pool = reinterpret_cast<Pool*>(aligned(allocation));
    pool->allocation = allocation, pool->alarm.create();
    for (pool->threads = 1; pool->threads < threads && pool->threads < MOST_THREADS; pool->threads++) {
        Helper& helper = pool->helpers[pool->threads];
        helper.pool = pool, helper.number = pool->threads;
        if (!helper.thread.start<Pool::help>(&helper)) break;
    }
    return pool;
}

KV_EXPORT void kv_stop_pool(Pool* pool) {
    pool->stopping.set(1), pool->announce();
    for (int t = 1; t < pool->threads; t++) pool->helpers[t].thread.join();
    free(pool->scratch), free(pool->allocation);
}

struct Call {
    int64_t (*kernel)(const void* op, Step* step);
    const void* op;
};

// Returns null, or what went wrong.
KV_EXPORT const char* kv_run(const Call* calls, int64_t count, Step* step) {
    if (step->rows < 0 || step->rows > MOST_ROWS) return "a step has too many rows";
    const uint64_t mode = swap_float_mode(IEEE_MODE);
    step->threads = step->pool->threads, step->error = nullptr;
    double spent = 0, then = seconds();
    for (const Call* call = calls; call < calls + count && step->rows && !step->error; call++) {
        call->kernel(call->op, step);
        // One operation uses up a quarter of the limit at most, since the process may have been suspended.
        const double now = seconds(), most = step->watchdog / 4;
        spent += now - then < most ? now - then : most, then = now;
        if (spent > step->watchdog) step->error = "an inference hung for longer than the watchdog allows";
    }
    swap_float_mode(mode);
    return step->error;
}
