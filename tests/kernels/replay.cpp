// Runs programs that test_other_builds.py recorded, where Python cannot: under qemu, or with sanitizers.
//
// The input is a series of int64: for each program, its regions of memory, the pointers between them, its
// calls and its step. After each program, all of its regions go to the output.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "step.h"

using Kernel = int64_t(const void*, Step*);
struct Call {
    Kernel* kernel;
    const void* op;
};
extern "C" Pool* kv_start_pool(int64_t threads);
extern "C" void kv_stop_pool(Pool* pool);
extern "C" const char* kv_run(const Call* calls, int64_t count, Step* step);
extern "C" const char* kv_instruction_sets();

#include "kernels.inc"  // Defines KERNELS, which the calls index.

int64_t next() {
    int64_t number = 0;
    return fread(&number, sizeof number, 1, stdin) ? number : 0;
}

int main() {
    fputs(kv_instruction_sets(), stderr);
    Pool* pool = kv_start_pool(3);
    while (const int64_t count = next()) {
        char** regions = static_cast<char**>(calloc(count, sizeof(char*)));
        int64_t* sizes = static_cast<int64_t*>(calloc(count, sizeof(int64_t)));
        for (int i = 0; i < count; i++) {
            regions[i] = static_cast<char*>(malloc(sizes[i] = next()));
            if (sizes[i] && !fread(regions[i], sizes[i], 1, stdin)) return 2;
        }
        const auto address = [&] {
            char* region = regions[next()];
            return region + next();
        };
        for (int64_t pointers = next(); pointers; pointers--) {
            char *at = address(), *target = address();
            memcpy(at, &target, sizeof target);
        }
        Step* step = reinterpret_cast<Step*>(address());
        step->pool = pool;
        for (int64_t calls = next(); calls; calls--) {
            const Call call = {KERNELS[next()], address()};
            if (kv_run(&call, 1, step)) return 3;
        }
        for (int i = 0; i < count; i++) fwrite(regions[i], 1, sizes[i], stdout), free(regions[i]);
        free(regions), free(sizes);
    }
    kv_stop_pool(pool);
}
