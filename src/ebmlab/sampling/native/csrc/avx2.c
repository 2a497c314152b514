/* The build for x86 processors with AVX2, whose vectors hold 8 floats. */
#ifdef __x86_64__
#include <immintrin.h>

#define SAMPLE ebmlab_sample_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define WIDTH 8
#define TILE 6 /* 12 sums, 2 values and a weight fill 15 of the 16 registers */
#define X86(operation) _mm256_##operation##_ps
#include "chain.h"
#endif
