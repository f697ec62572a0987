// The little that the library needs from the operating system.
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <time.h>
#endif

namespace {

#ifdef _WIN32
struct Thread {
    HANDLE handle;
    template <void (*body)(void*)>
    bool start(void* argument) {
        const auto entry = [](void* it) -> DWORD { return body(it), 0; };
        return (handle = CreateThread(nullptr, 0, entry, argument, 0, nullptr));
    }
    void join() { WaitForSingleObject(handle, INFINITE), CloseHandle(handle); }
};

struct Condition {
    SRWLOCK mutex;
    CONDITION_VARIABLE changed;
    void create() { InitializeSRWLock(&mutex), InitializeConditionVariable(&changed); }
    void lock() { AcquireSRWLockExclusive(&mutex); }
    void unlock() { ReleaseSRWLockExclusive(&mutex); }
    void wait() { SleepConditionVariableSRW(&changed, &mutex, INFINITE, 0); }
    void wake_all() { WakeAllConditionVariable(&changed); }
};

inline void yield() { SwitchToThread(); }

inline double seconds() {
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count), QueryPerformanceFrequency(&frequency);
    return double(count.QuadPart) / double(frequency.QuadPart);
}
#else
struct Thread {
    pthread_t handle;
    template <void (*body)(void*)>
    bool start(void* argument) {
        return !pthread_create(
            &handle, nullptr, [](void* it) -> void* { return body(it), nullptr; }, argument);
    }
    void join() { pthread_join(handle, nullptr); }
};

struct Condition {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    void create() { pthread_mutex_init(&mutex, nullptr), pthread_cond_init(&changed, nullptr); }
    void lock() { pthread_mutex_lock(&mutex); }
    void unlock() { pthread_mutex_unlock(&mutex); }
    void wait() { pthread_cond_wait(&changed, &mutex); }
    void wake_all() { pthread_cond_broadcast(&changed); }
};

inline void yield() { sched_yield(); }

inline double seconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return double(now.tv_sec) + 1e-9 * double(now.tv_nsec);
}
#endif

// `swap_float_mode` sets the thread's rounding and subnormal numbers' handling, and returns the old setting.
// Other libraries change those, and that would change bits.
#if defined(__x86_64__)
constexpr uint64_t IEEE_MODE = 0x1F80;
inline void relax() { __builtin_ia32_pause(); }
inline uint64_t swap_float_mode(uint64_t mode) {
    const uint64_t old = __builtin_ia32_stmxcsr();
    return __builtin_ia32_ldmxcsr(uint32_t(mode)), old;
}
#elif defined(__aarch64__)
constexpr uint64_t IEEE_MODE = 0;
inline void relax() { asm volatile("isb"); }
inline uint64_t swap_float_mode(uint64_t mode) {
    uint64_t old;
    asm volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode));
    return old;
}
#else
constexpr uint64_t IEEE_MODE = 0;
inline void relax() {}
inline uint64_t swap_float_mode(uint64_t mode) { return mode; }
#endif

}  // namespace
