/* AVX2 on x86-64, and 128-bit vectors elsewhere. */
#define FORWARD ebmlab_forward_narrow
#define BACKWARD ebmlab_backward_narrow
#define GROUP 3
#define ROWS 1
#ifdef __x86_64__
#define TARGET __attribute__((target("avx2,fma")))
#define WIDTH 8
#else
#define TARGET
#define WIDTH 4
#endif
#include "pooling.h"

/* How many of the two builds this processor can run. */
int ebmlab_builds(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return 2;
#endif
    return 1;
}
