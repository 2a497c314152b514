#ifdef __x86_64__
#define SAMPLE ebmlab_sample_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define WIDTH 8
#define TILE 6 /* 12 sums, 2 values and a weight fill 15 of the 16 registers */
#include "chain.h"
#endif
