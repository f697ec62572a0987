// Sharing work among threads, and memory that a thread reuses from call to call.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "kernels.h"

namespace kvactors {

// Calls body(0) to body(count - 1), on one thread for each `grain` of them at most.
//
// A thread goes through a range of its own, so that what it reads is contiguous and can be prefetched.
// Then it helps with the others' ranges, so that a thread that is late or interrupted holds nobody up.
template <class Body>
void for_each(Threads threads, int count, int grain, Body body) {
    constexpr int MOST = 64;
    const int used = std::min({threads.count, count / grain, MOST});
    if (used <= 1) {
        for (int item = 0; item < count; item++) body(item);
        return;
    }
    struct alignas(128) Range {
        std::atomic<int> next;
        int end;
    } ranges[MOST];
    for (int i = 0; i < used; i++) {
        ranges[i].next.store(int(int64_t{count} * i / used), std::memory_order_relaxed);
        ranges[i].end = int(int64_t{count} * (i + 1) / used);
    }
    const auto work = [&](int thread) {
        for (int i = 0; i < used; i++) {
            Range& range = ranges[(thread + i) % used];
            for (int item; (item = range.next.fetch_add(1, std::memory_order_relaxed)) < range.end;)
                body(item);
        }
    };
    threads.run(used, std::cref(work));
}

// Grows to the largest size asked of it. Its content does not survive that.
template <class T>
class Scratch {
public:
    T* reserve(size_t count) {
        const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
        if (lines > lines_.size()) lines_ = std::vector<Line>(lines + lines / 4);
        return reinterpret_cast<T*>(lines_.data());
    }

private:
    struct alignas(64) Line {
        char bytes[64];
    };
    std::vector<Line> lines_;
};

}  // namespace kvactors
