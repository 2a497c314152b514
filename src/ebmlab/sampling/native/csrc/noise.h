/* Standard normal noise that is a function of (seed, step, chain, coordinate), and so does not depend on the
 * number of threads. */

/* Turn each counter (a, b) into 64 random bits in place, by Threefry-2x32 with 20 rounds (Salmon et al. 2011). */
INLINE void threefry(uint32_t key0, uint32_t key1, uvec a[GROUP], uvec b[GROUP]) {
    const int rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32_t keys[3] = {key0, key1, key0 ^ key1 ^ 0x1bd11bda};
    EACH a[i] += keys[0], b[i] += keys[1];
    UNROLL for (uint32_t stage = 1; stage <= 5; stage++) {
        UNROLL for (int round = 0; round < 4; round++) {
            const int by = rotations[(stage - 1) % 2 * 4 + round];
            EACH a[i] += b[i];
            EACH b[i] = (b[i] << by | b[i] >> (32 - by)) ^ a[i];
        }
        EACH a[i] += keys[stage % 3], b[i] += keys[(stage + 1) % 3] + stage;
    }
}

/* Turn each 64 random bits into two independent normal numbers, by the Box-Muller transform. */
INLINE void normal_pairs(const uvec a[GROUP], const uvec b[GROUP], vec first[GROUP], vec second[GROUP]) {
    vec radius[GROUP];
    EACH radius[i] = (__builtin_convertvector((ivec)(a[i] >> 1), vec) + 0.5f) * 0x1p-31f;
    logarithms(radius);
    EACH radius[i] = square_root(-2.0f * radius[i]);

    /* Short Taylor series suffice on a quarter of the circle. The two lowest bits of b choose the quarter. */
    EACH {
        vec t = __builtin_convertvector((ivec)b[i] >> 2, vec) * (0.785398163f * 0x1p-29f), t2 = t * t;
        vec sine = t * (1.0f + t2 * (-1.0f / 6 + t2 * (1.0f / 120 + t2 * (-1.0f / 5040))));
        vec cosine = 1.0f + t2 * (-0.5f + t2 * (1.0f / 24 + t2 * (-1.0f / 720 + t2 * (1.0f / 40320))));
        cosine = (vec)((uvec)cosine ^ b[i] << 31);
        ivec swap = (b[i] & 2) == 0;
        first[i] = radius[i] * choose(swap, sine, cosine);
        second[i] = radius[i] * choose(swap, cosine, sine);
    }
}

/* Fill `noise` for one block. This works in whole groups, so it may write up to 2 * GROUP vectors past the
 * `size` coordinates. */
static TARGET void draw_noise(uint64_t seed, uint32_t step, uint32_t first_chain, size_t size, vec *noise) {
    uvec chains = {0};
    for (int lane = 0; lane < WIDTH; lane++) chains[lane] = first_chain + lane;
    for (size_t pair = 0; 2 * pair < size; pair += GROUP / VECTORS, noise += 2 * GROUP) {
        uvec a[GROUP], b[GROUP];
        vec first[GROUP], second[GROUP];
        EACH a[i] = chains + (uint32_t)(i % VECTORS * WIDTH), b[i] = (uvec){0} + (uint32_t)(pair + i / VECTORS);
        threefry((uint32_t)seed, (uint32_t)(seed >> 32) + step, a, b);
        normal_pairs(a, b, first, second);
        EACH {
            vec *both = noise + i / VECTORS * 2 * VECTORS + i % VECTORS;
            both[0] = first[i], both[VECTORS] = second[i];
        }
    }
}
