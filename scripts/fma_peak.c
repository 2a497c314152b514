/* Loops that reach the processor's peak float32 rate, one for each instruction set of the sampler's kernel.
 * bench_kernel.py compiles this file, and compares the kernel with these loops.
 *
 * Each loop updates `count` independent vectors of `width` floats, so no multiply-add waits for another.
 * It returns the number of floating-point operations that it did. The volatile variable stops the compiler
 * from removing the loop. */

#define PEAK(name, target, width, count)                                                      \
    target double name(long rounds, float rate) {                                             \
        typedef float vec __attribute__((vector_size(4 * width)));                            \
        vec sums[count];                                                                      \
        for (int i = 0; i < count; i++) sums[i] = (vec){0} + (rate + i);                      \
        for (long round = 0; round < rounds; round++)                                         \
            _Pragma("GCC unroll 24") for (int i = 0; i < count; i++) sums[i] += sums[i] * rate; \
        for (int i = 1; i < count; i++) sums[0] += sums[i];                                   \
        volatile vec kept __attribute__((unused)) = sums[0];                                  \
        return 2.0 * width * count * rounds;                                                  \
    }

#ifdef __x86_64__
PEAK(portable, , 4, 14) /* This is SSE2, which multiplies and adds separately. */
PEAK(avx2, __attribute__((target("avx2,fma"))), 8, 14)
PEAK(avx512, __attribute__((target("avx512f"))), 16, 24)
#else
PEAK(portable, , 4, 24)
#endif
