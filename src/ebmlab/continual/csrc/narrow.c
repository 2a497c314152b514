/* The build for AVX2 on x86-64, and for 128-bit vectors on other processors. pooling.h explains the macros. */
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

/* Count the builds that this processor can run: 0 for neither, 1 for only this one, and 2 for wide.c too. */
int ebmlab_builds(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return 2;
#endif
    return 1;
}
