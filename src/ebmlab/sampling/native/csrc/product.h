/* One matrix product that follows a wiring table serves convolutions and linear layers, in both passes.
 *
 * Values are laid out as [position][channel][chain]. The output channels are computed in tiles of at most
 * TILE channels, whose sums all fit in registers.
 */

#ifndef WEIGHT
#define WEIGHT float
#endif

typedef struct {
    const Wiring *wiring;
    size_t inputs, outputs, taps; /* inputs and outputs count channels */
    const float *bias;            /* NULL if there is none */
    WEIGHT *weights;              /* [tile][slot][input][channel within the tile] */
    size_t width, wide_channels;  /* tiles have `width` channels, or one more below channel `wide_channels` */
} Product;

/* WRITE stores the sums in `out`, and SCALE multiplies `out` by them. SCATTER adds each sum to the coordinate
 * of `out` that `targets` names, unless that is -1. */
typedef enum { WRITE, SCALE, SCATTER } Use;

/* This is the wiring of a plain matrix product, in which one position reads one position. */
static const Wiring POINTWISE = {1, (const int32_t[]){0, 1}, (const Run[]){{0, 0, 1}}, (const int32_t[]){0}};

/* Split the output channels into tiles of nearly equal width, such as 16 into 6 + 5 + 5. A narrow last tile
 * would have too few independent sums to keep the processor busy. */
static void cut_tiles(Product *product) {
    const size_t tiles = (product->outputs + TILE - 1) / TILE;
    product->width = product->outputs / tiles;
    product->wide_channels = product->outputs % tiles * (product->width + 1);
}

/* Copy `weight` into the order in which the product reads it. The strides are those of `weight`. If there are
 * more outputs than `channels`, as in a patch, the later ones continue with the next tap. */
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

/* Compute the output channels from `start` up to `stop`, in tiles of `width`. That is a compile-time constant at
 * every call, so the sums stay in registers. */
INLINE void multiply_tiles(int width, size_t start, size_t stop, const Product *product, int position,
                           const vec *in, vec *out, Use use, const int32_t *targets) {
    const size_t inputs = product->inputs;
    const Wiring *wiring = use == SCATTER ? &POINTWISE : product->wiring; /* a constant removes the loop over runs */
    const Run *runs = wiring->runs + wiring->first_run[position];
    const Run *end = wiring->runs + wiring->first_run[position + 1];
    for (; start < stop; start += width) {
        if (use == SCATTER) {
            /* Skip a tile that lies wholly on padding: the sign bit survives only if every target is -1. */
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

/* Compute all output channels of one position. Its inputs stay in the L1 cache while the weights stream past. */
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
