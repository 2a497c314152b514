/* 128-bit vectors, which the compiler maps to NEON or SSE2. */
#define SAMPLE ebmlab_sample_portable
#define TARGET
#define WIDTH 4
#define TILE 4
#include "chain.h"

int ebmlab_instruction_sets(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 3 : 2;
#endif
    return 1;
}
