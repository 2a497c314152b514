/* Convolutions and linear layers, in either direction, as one product over a wiring table.
 *
 * Values are laid out [position][channel][chain]. The including file defines TILE, the number of
 * output channels whose sums fit in registers.
 */

#ifndef WEIGHT
#define WEIGHT float
#endif

typedef struct {
    const Wiring *wiring;
    size_t inputs, outputs, taps; /* inputs and outputs count channels */
    const float *bias;            /* or NULL */
    WEIGHT *weights;              /* [tile][slot][input][channel within the tile] */
    size_t width, wide_channels;  /* tiles have this width, but are one wider up to wide_channels */
} Product;

/* The sums replace `out`, multiply it, or are each added to the coordinate that `targets` names, if any. */
typedef enum { WRITE, SCALE, SCATTER } Use;

/* One position that reads one position. */
static const Wiring POINTWISE = {1, (const int32_t[]){0, 1}, (const Run[]){{0, 0, 1}}, (const int32_t[]){0}};

/* Even tiles: 16 channels go as 6 + 5 + 5, as a narrow last tile would wait on its own sums. */
static void cut_tiles(Product *product) {
    const size_t tiles = (product->outputs + TILE - 1) / TILE;
    product->width = product->outputs / tiles;
    product->wide_channels = product->outputs % tiles * (product->width + 1);
}

/* The strides are those of `weight`. Outputs past `channels` go on to its next tap, as in a patch. */
static void pack_weights(const Product *product, const float *weight, size_t input_stride, size_t output_stride,
                         size_t channels) {
    WEIGHT *packed = product->weights;
    for (size_t start = 0, width; start < product->outputs; start += width) {
        width = product->width + (start < product->wide_channels);
        size_t offsets[TILE];
        for (size_t j = 0; j < width; j++)
            offsets[j] = (start + j) % channels * output_stride + (start + j) / channels;
        for (size_t slot = 0; slot < product->taps; slot++) {
            const float *tap = weight + product->wiring->tap_of_slot[slot];
            for (size_t input = 0; input < product->inputs; input++)
                for (size_t j = 0; j < width; j++)
                    *packed++ = tap[input * input_stride + offsets[j]] - (WEIGHT){0};
        }
    }
}

#define EACH_CHANNEL UNROLL for (int j = 0; j < width; j++)
#define EACH_VECTOR UNROLL for (int v = 0; v < VECTORS; v++)
#define EACH_SUM EACH_CHANNEL EACH_VECTOR

/* Channels `start` to `stop`. `width` is a constant at every call, so the sums stay in registers. */
INLINE void multiply_tiles(int width, size_t start, size_t stop, const Product *product, int position,
                           const vec *in, vec *out, Use use, const int32_t *targets) {
    const size_t inputs = product->inputs;
    const Wiring *wiring = use == SCATTER ? &POINTWISE : product->wiring; /* so that its loop folds away */
    const Run *runs = wiring->runs + wiring->first_run[position];
    const Run *end = wiring->runs + wiring->first_run[position + 1];
    for (; start < stop; start += width) {
        if (use == SCATTER) {
            int32_t all = -1;
            EACH_CHANNEL all &= targets[start + j];
            if (all < 0) continue;
        }
        const WEIGHT *tile = product->weights + start * inputs * product->taps;
        vec sums[TILE][VECTORS];
        EACH_SUM sums[j][v] = splat(0.0f);
        if (use == WRITE && product->bias) EACH_SUM sums[j][v] = splat(product->bias[start + j]);

        for (const Run *run = runs; run < end; run++) {
            const vec *values = in + run->source * inputs * VECTORS;
            const WEIGHT *weights = tile + run->slot * inputs * width;
            const vec *last = values + run->length * inputs * VECTORS;
            _Pragma("GCC unroll 4") do {
                EACH_SUM sums[j][v] += weights[j] * values[v];
                weights += width, values += VECTORS;
            } while (values != last);
        }

        vec *results = out + start * VECTORS;
        if (use == WRITE) EACH_SUM results[j * VECTORS + v] = sums[j][v];
        if (use == SCALE) EACH_SUM results[j * VECTORS + v] *= sums[j][v];
        if (use == SCATTER) EACH_CHANNEL {
            const ptrdiff_t target = targets[start + j];
            if (target >= 0) EACH_VECTOR out[target * VECTORS + v] += sums[j][v];
        }
    }
}

/* All channels of one position. Its inputs stay in L1 while the weights stream past. */
INLINE void multiply(const Product *product, int position, const vec *in, vec *out, Use use,
                     const int32_t *targets) {
    for (size_t start = 0, stop; start < product->outputs; start = stop) {
        const int wide = start < product->wide_channels;
        stop = wide ? product->wide_channels : product->outputs;
#define CASE(n) \
    case n: if (n <= TILE) multiply_tiles(n, start, stop, product, position, in, out, use, targets); break;
        switch (product->width + wide) {
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
            CASE(9) CASE(10) CASE(11) CASE(12) CASE(13) CASE(14) CASE(15) CASE(16)
        }
#undef CASE
    }
}
