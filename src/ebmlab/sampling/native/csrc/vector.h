/* Vector types and elementary functions. The including file defines WIDTH and TARGET. On x86 it also defines
 * X86(operation), which names the intrinsic for that operation. */

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLL _Pragma("GCC unroll 16")

/* It takes this many vectors to hold one value for every chain in a block. */
#define VECTORS (BLOCK / WIDTH)

/* In a long formula each operation waits for the last. Taking GROUP vectors through it
 * together, a line at a time, keeps the processor busy meanwhile. */
#define GROUP 4
#define EACH UNROLL for (int i = 0; i < GROUP; i++)

/* Adding 1.5 * 2^23 rounds a float to an integer, which it leaves in the low bits. */
#define ROUNDER 12582912.0f

typedef float vec __attribute__((vector_size(4 * WIDTH)));
typedef int32_t ivec __attribute__((vector_size(4 * WIDTH)));
typedef uint32_t uvec __attribute__((vector_size(4 * WIDTH)));

/* Broadcast a number to every lane. */
INLINE vec splat(float value) { return value - (vec){0}; }

/* Take each lane from `yes` where the mask is set, and from `no` elsewhere. */
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

INLINE vec absolute(vec x) { return (vec)((ivec)x & INT32_MAX); }

/* A NaN passes through, as in torch.clamp, so that the caller sees divergence. */
INLINE vec clamp(vec x, float low, float high) {
#ifdef X86
    return X86(min)(splat(high), X86(max)(splat(low), x));
#else
    x = choose(x < low, splat(low), x);
    return choose(x > high, splat(high), x);
#endif
}

INLINE vec square_root(vec x) {
#ifdef X86
    return X86(sqrt)(x);
#else
    for (int lane = 0; lane < WIDTH; lane++) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
#endif
}

/* Compute 1 / (1 + exp(-x)). Here exp(-x) = 2^n 2^r, with an integer n and |r| <= 1/2, and a minimax polynomial
 * gives 2^r with a relative error of 1e-7. */
INLINE void sigmoids(const vec x[GROUP], vec result[GROUP]) {
    vec r[GROUP], n[GROUP], power[GROUP];
    EACH r[i] = clamp(x[i], -40.0f, 40.0f); /* keeps later products clear of slow subnormal numbers */
    EACH n[i] = r[i] * -1.44269504f + ROUNDER;
    EACH r[i] = r[i] * -1.44269504f - (n[i] - ROUNDER);
    EACH power[i] = r[i] * 0.00132647291f + 0.00967151264f;
    EACH power[i] = power[i] * r[i] + 0.0555073374f;
    EACH power[i] = power[i] * r[i] + 0.240222421f;
    EACH power[i] = power[i] * r[i] + 0.693146978f;
    EACH power[i] = power[i] * r[i] + 1.0f;
    EACH result[i] = 1.0f / (1.0f + (vec)((uvec)power[i] + ((uvec)n[i] << 23)));
}

/* Replace x by its natural logarithm. It must be positive and not subnormal. Here x = 2^e m with m near 1, and
 * a series gives ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE void logarithms(vec x[GROUP]) {
    const int32_t root_half = 0x3f3504f3;
    ivec e[GROUP];
    vec z[GROUP], series[GROUP];
    EACH e[i] = ((ivec)x[i] - root_half) >> 23;
    EACH x[i] = (vec)((uvec)x[i] - ((uvec)e[i] << 23));
    EACH z[i] = (x[i] - 1.0f) / (x[i] + 1.0f);
    EACH series[i] = z[i] * z[i] * (2.0f / 9) + 2.0f / 7;
    EACH series[i] = z[i] * z[i] * series[i] + 2.0f / 5;
    EACH series[i] = z[i] * z[i] * series[i] + 2.0f / 3;
    EACH series[i] = z[i] * z[i] * series[i] + 2.0f;
    EACH x[i] = __builtin_convertvector(e[i], vec) * 0.693147181f + z[i] * series[i];
}
