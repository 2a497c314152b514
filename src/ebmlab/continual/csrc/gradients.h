/* The backward pass. Only a cell's winner has a gradient, so three quarters of a convolution's backward
 * pass multiply by zero. This lists the other products, and does only those. */

#define STRIP 96   /* floats whose sums are in registers, in ROWS of a kernel. It must divide 3 * channels */
#define CELLS 36   /* listed at a time, so that what they read stays in cache */
#define OUTPUTS 64 /* likewise */
#define EACH UNROLLED(r, ROWS) UNROLLED(i, STRIP / WIDTH)

typedef struct {
    int32_t offset;
    float factor;
} Term;

/* Keeps no zero, and takes no branch, which could not be predicted. */
static inline void append(Term *list, int *count, Term term) {
    list[*count] = term;
    *count += term.factor != 0;
}

INLINE void add_terms(float *target, int target_row, const float *source, int source_row, const Term *terms,
                      int count) {
    vec sums[ROWS][STRIP / WIDTH];
    EACH sums[r][i] = ((vec *)(target + r * target_row))[i];
    for (const Term *term = terms; term < terms + count; term++)
        EACH sums[r][i] += term->factor * ((const vec *)(source + term->offset + r * source_row))[i];
    EACH ((vec *)(target + r * target_row))[i] = sums[r][i];
}

/* What a block of one image's cells and output channels adds to both gradients. */
static TARGET void add_block(const Job *job, int64_t image, int first_cell, int first_output, float *to_weight) {
    const int channels = job->channels, width = job->width, columns = width / 2 - 1;
    const int all_cells = (job->height / 2 - 1) * columns, kernel_row = 3 * channels, x_row = width * channels;
    const int cells = least(CELLS, all_cells - first_cell), outputs = least(OUTPUTS, channels - first_output);
    Term by_output[OUTPUTS][CELLS], by_corner[4 * CELLS][OUTPUTS];
    int of_output[OUTPUTS] = {0}, of_corner[4 * CELLS] = {0}, places[4 * CELLS];

    for (int cell = 0; cell < cells; cell++) {
        const int row = (first_cell + cell) / columns * 2, column = (first_cell + cell) % columns * 2;
        const int64_t at = (image * all_cells + first_cell + cell) * channels + first_output;
        for (int k = 0; k < 4; k++) places[4 * cell + k] = ((row + k / 2) * width + column + k % 2) * channels;
        for (int o = 0; o < outputs; o++) {
            const int step = job->winners[at + o] - (row * 2 * columns + column);
            const int corner = 4 * cell + 2 * (step > 1) + (step & 1);
            const float factor = job->pooled[at + o];
            append(by_output[o], &of_output[o], (Term){places[corner], factor});
            append(by_corner[corner], &of_corner[corner], (Term){o * 3 * kernel_row, factor});
        }
    }

    for (int row = 0; row < 3; row += ROWS)
        for (int strip = 0; strip < kernel_row; strip += STRIP) {
            const int64_t in_x = (image * job->height + row) * x_row + strip;
            const int64_t in_weight = (int64_t)(3 * first_output + row) * kernel_row + strip;
            for (int o = 0; o < outputs; o++)
                add_terms(to_weight + in_weight + o * 3 * kernel_row, kernel_row, job->x + in_x, x_row, by_output[o],
                          of_output[o]);
            for (int k = 0; k < 4 * cells; k++)
                add_terms(job->to_x + in_x + places[k], x_row, job->weight + in_weight, kernel_row, by_corner[k],
                          of_corner[k]);
        }
}

TARGET void BACKWARD(Job *job) {
    const int64_t size = job->height * job->width * job->channels, weights = 9 * job->channels * job->channels;
    const int cells = (job->height / 2 - 1) * (job->width / 2 - 1);
    for (int64_t part; (part = take_part(job)) < job->parts;) {
        float *to_weight = memset(job->to_weight + part * weights, 0, weights * sizeof(float));
        for (int64_t image = part; image < job->images; image += job->parts) {
            float *to_x = memset(job->to_x + image * size, 0, size * sizeof(float));
            const float *x = job->x + image * size;
            for (int cell = 0; cell < cells; cell += CELLS)
                for (int output = 0; output < job->channels; output += OUTPUTS)
                    add_block(job, image, cell, output, to_weight);
            for (int64_t i = 0; i < size; i++) to_x[i] = x[i] == 0 ? 0 : to_x[i];
        }
    }
}
