/* Vector types and elementary functions. The including file defines WIDTH and TARGET. */
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLL _Pragma("GCC unroll 16")

/* Vectors that hold one value of every chain in a block. */
#define VECTORS (BLOCK / WIDTH)

typedef float vec __attribute__((vector_size(4 * WIDTH)));
typedef int32_t ivec __attribute__((vector_size(4 * WIDTH)));
typedef uint32_t uvec __attribute__((vector_size(4 * WIDTH)));

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

/* A NaN passes through, as in torch.clamp, so that the caller sees divergence. */
INLINE vec clamp(vec x, float low, float high) {
    x = choose(x < low, splat(low), x);
    return choose(x > high, splat(high), x);
}

/* For |x| < 87: x = n ln 2 + r, then a Taylor series in r, good to float precision. */
INLINE vec exponential(vec x) {
    const float rounder = 12582912.0f; /* adding 1.5 * 2^23 leaves n in the low bits */
    vec shifted = x * 1.44269504f + rounder;
    vec r = x - (shifted - rounder) * 0.693147181f;
    vec series = r * (1.0f / 720) + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return (vec)((uvec)series + ((uvec)shifted << 23));
}

/* The clamp keeps later products clear of subnormal numbers, which are slow. */
INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(clamp(-x, -40.0f, 40.0f))); }

/* For normal x > 0: x = 2^e m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE vec logarithm(vec x) {
    const int32_t root_half = 0x3f3504f3;
    ivec e = ((ivec)x - root_half) >> 23;
    vec m = (vec)((uvec)x - ((uvec)e << 23));
    vec z = (m - 1.0f) / (m + 1.0f), z2 = z * z;
    vec series = (((z2 * (2.0f / 9) + 2.0f / 7) * z2 + 2.0f / 5) * z2 + 2.0f / 3) * z2 + 2.0f;
    return __builtin_convertvector(e, vec) * 0.693147181f + z * series;
}

INLINE vec square_root(vec x) {
    for (int lane = 0; lane < WIDTH; lane++) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}
