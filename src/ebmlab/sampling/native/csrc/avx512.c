#ifdef __x86_64__
#define SAMPLE ebmlab_sample_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define WIDTH 16
#define TILE 16
#include "chain.h"
#endif
