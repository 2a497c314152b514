/* Standard normal noise as a function of (seed, step, chain, coordinate), so threads cannot change it. */

/* Threefry-2x32 with 20 rounds (Salmon et al. 2011): turns a counter into 64 random bits. */
INLINE void threefry(uint32_t key0, uint32_t key1, uvec *a, uvec *b) {
    const int rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32_t keys[3] = {key0, key1, key0 ^ key1 ^ 0x1bd11bda};
    *a += keys[0];
    *b += keys[1];
    UNROLL for (uint32_t group = 1; group <= 5; group++) {
        UNROLL for (int round = 0; round < 4; round++) {
            int by = rotations[(group - 1) % 2 * 4 + round];
            *a += *b;
            *b = (*b << by | *b >> (32 - by)) ^ *a;
        }
        *a += keys[group % 3];
        *b += keys[(group + 1) % 3] + group;
    }
}

/* Box-Muller: two independent normals for each lane's chain. */
INLINE void normal_pair(uint64_t seed, uint32_t step, uvec chains, uint32_t pair, vec *first, vec *second) {
    uvec a = chains, b = (uvec){0} + pair;
    threefry((uint32_t)seed, (uint32_t)(seed >> 32) + step, &a, &b);
    vec uniform = (__builtin_convertvector((ivec)(a >> 1), vec) + 0.5f) * 0x1p-31f;
    vec radius = square_root(-2.0f * logarithm(uniform));

    /* Short series suffice on a quarter of the circle; two spare bits pick the quarter. */
    vec t = __builtin_convertvector((ivec)b >> 2, vec) * (0.785398163f * 0x1p-29f), t2 = t * t;
    vec sine = t * (1.0f + t2 * (-1.0f / 6 + t2 * (1.0f / 120 + t2 * (-1.0f / 5040))));
    vec cosine = 1.0f + t2 * (-0.5f + t2 * (1.0f / 24 + t2 * (-1.0f / 720 + t2 * (1.0f / 40320))));
    cosine = (vec)((uvec)cosine ^ b << 31);
    ivec swap = (b & 2) == 0;
    *first = radius * choose(swap, sine, cosine);
    *second = radius * choose(swap, cosine, sine);
}
