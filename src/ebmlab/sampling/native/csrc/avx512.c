/* The build for x86 processors with AVX-512, whose vectors hold 16 floats. */
#ifdef __x86_64__
#include <immintrin.h>

#define SAMPLE ebmlab_sample_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define WIDTH 16
#define TILE 16
#define X86(operation) _mm512_##operation##_ps
#include "chain.h"
#endif
