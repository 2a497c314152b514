/* The forward pass, by Winograd's algorithm F(2 × 2, 3 × 3).
 *
 * A cell depends on a 4 × 4 patch of the input. After the patch and the kernel are transformed, its four outputs
 * need 16 multiplications for each pair of channels, whereas a direct convolution needs 36.
 *
 * pooling.py has already transformed the kernels. `weight` is indexed as
 * [output channel / BAND][16][input channel][output channel % BAND]. */

/* The sums of this many output channels are kept in registers, for each of GROUP cells. */
#define BAND 32
#define VECTORS (BAND / WIDTH)

typedef int32_t ivec __attribute__((vector_size(4 * WIDTH)));
typedef int64_t lvec __attribute__((vector_size(8 * WIDTH), aligned(8)));

/* Transform a cell's 4 × 4 patch for WIDTH channels, and store the 16 resulting vectors `stride` floats apart.
 * `row` is the number of floats in one row of the input. */
INLINE void transform(const float *patch, int row, int channels, float *values, int stride) {
    vec d[4][4];
    UNROLLED(j, 4) {
        vec p[4];
        UNROLLED(i, 4) p[i] = *(const vec *)(patch + i * row + j * channels);
        d[0][j] = p[0] - p[2], d[1][j] = p[1] + p[2], d[2][j] = p[2] - p[1], d[3][j] = p[1] - p[3];
    }
    UNROLLED(i, 4) {
        const vec t[4] = {d[i][0] - d[i][2], d[i][1] + d[i][2], d[i][2] - d[i][1], d[i][1] - d[i][3]};
        UNROLLED(j, 4) *(vec *)(values + (4 * i + j) * stride) = t[j];
    }
}

/* Transform 16 products back into a cell's four outputs, return the largest, and store its position in `winner`.
 * `first` is the position of the cell's top left output, and `row` is the width of the convolution's output.
 * As in PyTorch, the first of equal values wins, and NaN wins over any number. */
INLINE vec pool(const vec m[16], int first, int row, ivec *winner) {
    vec t[2][4], best = (vec){0} - __builtin_inff();
    UNROLLED(j, 4) t[0][j] = m[j] + m[4 + j] + m[8 + j], t[1][j] = m[4 + j] - m[8 + j] - m[12 + j];
    *winner = (ivec){0} + first;
    UNROLLED(i, 2) UNROLLED(j, 2) {
        const vec output = j ? t[i][1] - t[i][2] - t[i][3] : t[i][0] + t[i][1] + t[i][2];
        const ivec wins = (output > best) | (output != output);
        best = (vec)((wins & (ivec)output) | (~wins & (ivec)best));
        *winner = (wins & (first + i * row + j)) | (~wins & *winner);
    }
    return best;
}

/* Compute `count` consecutive cells of one image, where count <= GROUP.
 * A shorter group is filled up with copies of its last cell, so that the loops have fixed lengths. */
static TARGET void forward_group(const Job *job, int64_t image, int first_cell, int count) {
    const int channels = job->channels, row = job->width * channels, columns = job->width / 2 - 1;
    const int64_t at = (image * (job->height / 2 - 1) * columns + first_cell) * channels;
    __attribute__((aligned(64))) float values[channels / BAND][16][GROUP][BAND];
    __attribute__((aligned(64))) vec products[GROUP][VECTORS][16];
    int corners[GROUP];

    /* Transform each cell's patch. */
    for (int g = 0; g < GROUP; g++) {
        const int cell = first_cell + least(g, count - 1), top = cell / columns * 2, left = cell % columns * 2;
        const float *patch = job->x + (image * job->height + top) * row + left * channels;
        corners[g] = top * 2 * columns + left;
        for (int c = 0; c < channels; c += WIDTH)
            transform(patch + c, row, channels, &values[c / BAND][0][g][c % BAND], GROUP * BAND);
    }
    const vec *weights = (const vec *)job->weight;
    for (int output = 0; output < channels; output += BAND) {
        /* Multiply by the kernels and sum over the input channels, for each of the 16 transformed values. */
        for (int k = 0; k < 16; k++) {
            vec sums[GROUP][VECTORS] = {0};
            for (int band = 0; band < channels / BAND; band++)
                for (int c = 0; c < BAND; c++, weights += VECTORS)
                    UNROLLED(g, GROUP) UNROLLED(v, VECTORS) sums[g][v] += values[band][k][g][c] * weights[v];
            UNROLLED(g, GROUP) UNROLLED(v, VECTORS) products[g][v][k] = sums[g][v];
        }
        /* Pool each cell. The bias cannot change the winner, so it is added afterwards. */
        for (int g = 0; g < count; g++)
            for (int v = 0, o = output; v < VECTORS; v++, o += WIDTH) {
                ivec winner;
                const vec best = pool(products[g][v], corners[g], 2 * columns, &winner);
                *(vec *)(job->pooled + at + g * channels + o) = best + *(const vec *)(job->bias + o);
                *(lvec *)(job->winners + at + g * channels + o) = __builtin_convertvector(winner, lvec);
            }
    }
}

/* Fill `pooled` and `winners`. */
TARGET void FORWARD(Job *job) {
    const int cells = (job->height / 2 - 1) * (job->width / 2 - 1);
    for (int64_t image; (image = take_part(job)) < job->images;)
        for (int cell = 0; cell < cells; cell += GROUP) forward_group(job, image, cell, least(GROUP, cells - cell));
}
