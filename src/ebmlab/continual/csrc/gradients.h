/* The backward pass.
 *
 * Only a cell's winner receives a gradient, so three quarters of the products in an ordinary convolution's
 * backward pass are with zero. This code lists the remaining products, and computes only those. */

/* The sums of this many floats are kept in registers, for each of ROWS kernel rows. It must divide 3 * channels. */
#define STRIP 96
/* A block has at most this many cells and output channels, so that the data it reads stays in the cache. */
#define CELLS 36
#define OUTPUTS 64
/* Loop over all the sums that are in registers. */
#define EACH UNROLLED(r, ROWS) UNROLLED(i, STRIP / WIDTH)

/* One product: `factor` times the values that start at `offset` in a source array. */
typedef struct {
    int32_t offset;
    float factor;
} Term;

/* Append a term unless its factor is zero. A branch here would be unpredictable, so the term is always written,
 * and only the count depends on the factor. */
static inline void append(Term *list, int *count, Term term) {
    list[*count] = term;
    *count += term.factor != 0;
}

/* Add all the terms to a strip of `target`. `target_row` and `source_row` are the arrays' strides between rows. */
INLINE void add_terms(float *target, int target_row, const float *source, int source_row, const Term *terms,
                      int count) {
    vec sums[ROWS][STRIP / WIDTH];
    EACH sums[r][i] = ((vec *)(target + r * target_row))[i];
    for (const Term *term = terms; term < terms + count; term++)
        EACH sums[r][i] += term->factor * ((const vec *)(source + term->offset + r * source_row))[i];
    EACH ((vec *)(target + r * target_row))[i] = sums[r][i];
}

/* Add the contribution of one block of an image's cells and output channels to the gradients of x and the weight. */
static TARGET void add_block(const Job *job, int64_t image, int first_cell, int first_output, float *to_weight) {
    const int channels = job->channels, width = job->width, columns = width / 2 - 1;
    const int all_cells = (job->height / 2 - 1) * columns, kernel_row = 3 * channels, x_row = width * channels;
    const int cells = least(CELLS, all_cells - first_cell), outputs = least(OUTPUTS, channels - first_output);
    Term by_output[OUTPUTS][CELLS], by_corner[4 * CELLS][OUTPUTS];
    int of_output[OUTPUTS] = {0}, of_corner[4 * CELLS] = {0}, places[4 * CELLS];

    /* List each winner twice: under its output channel for the weight's gradient, and under its corner of the
     * cell for the gradient of x. `places` holds the offset in x of each corner's 3 × 3 patch. */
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

/* Fill `to_x` and each part's `to_weight`. */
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
            /* Apply the derivative of the ReLU. */
            for (int64_t i = 0; i < size; i++) to_x[i] = x[i] == 0 ? 0 : to_x[i];
        }
    }
}
