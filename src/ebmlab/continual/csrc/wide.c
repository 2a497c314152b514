/* The build for AVX-512, which exists only on x86-64. pooling.h explains the macros. */
#ifdef __x86_64__
#define FORWARD ebmlab_forward_wide
#define BACKWARD ebmlab_backward_wide
#define GROUP 9
#define ROWS 3
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define WIDTH 16
#include "pooling.h"
#endif
