/* The build for any processor. It uses 128-bit vectors, which the compiler maps to NEON or SSE2. */
#define SAMPLE ebmlab_sample_portable
#define TARGET
#define WIDTH 4
#ifdef __SSE2__
#include <emmintrin.h>
#define TILE 2     /* 8 sums and 4 values leave registers free for the products */
#define WEIGHT vec /* SSE2 cannot broadcast a number while loading it, so weights are stored as vectors */
#define X86(operation) _mm_##operation##_ps
#else
#define TILE 4
#endif
#include "chain.h"

int ebmlab_instruction_sets(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 3 : 2;
#endif
    return 1;
}
