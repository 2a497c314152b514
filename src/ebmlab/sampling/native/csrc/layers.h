/* Convolutions and linear layers, forward and backward, as one product over a wiring table.
 *
 * Values are laid out [position][channel][chain]. The including file defines TILE, the number of
 * output channels whose sums fit in registers.
 */

typedef struct {
    const Wiring *wiring;
    int inputs, outputs, taps; /* inputs and outputs count channels */
    float *weights;            /* [tile][slot][input][channel within the tile] */
    const float *bias;
} Product;

/* Even tiles: 16 channels go as 6 + 5 + 5, as a narrow last tile would stall on FMA latency. */
static int tile_width(int channels_left) {
    int tiles = (channels_left + TILE - 1) / TILE;
    return (channels_left + tiles - 1) / tiles;
}

static void pack_weights(Product *product, const float *weight, size_t input_stride, size_t output_stride) {
    float *packed = product->weights;
    for (int start = 0, width; start < product->outputs; start += width) {
        width = tile_width(product->outputs - start);
        for (int slot = 0; slot < product->taps; slot++)
            for (int input = 0; input < product->inputs; input++)
                for (int output = start; output < start + width; output++)
                    *packed++ = weight[output * output_stride + input * input_stride +
                                       product->wiring->tap_of_slot[slot]];
    }
}

INLINE void accumulate(int width, vec sums[][VECTORS], const float *weights, const vec *values) {
    UNROLL for (int j = 0; j < width; j++)
        UNROLL for (int v = 0; v < VECTORS; v++) sums[j][v] += weights[j] * values[v];
}

/* `width` is a constant at every call, so the sums stay in registers. */
INLINE void multiply_tile(int width, const Product *product, int position, int start, const vec *in, vec *out) {
    /* One or two channels would wait on their own FMAs: keep several partial sums of each. */
    const int parts = width <= 2 ? 4 / width : 1;
    const size_t inputs = product->inputs;
    vec sums[TILE][VECTORS];
    UNROLL for (int j = 0; j < width * parts; j++)
        UNROLL for (int v = 0; v < VECTORS; v++)
            sums[j][v] = splat(product->bias && j < width ? product->bias[start + j] : 0.0f);

    const Wiring *wiring = product->wiring;
    const float *tile = product->weights + start * inputs * product->taps;
    const Run *run = wiring->runs + wiring->first_run[position];
    for (const Run *end = wiring->runs + wiring->first_run[position + 1]; run < end; run++) {
        const vec *values = in + run->source * inputs * VECTORS;
        const float *weights = tile + run->slot * inputs * width;
        size_t left = run->length * inputs;
        for (; parts > 1 && left >= (size_t)parts; left -= parts)
            UNROLL for (int part = 0; part < parts; part++, weights += width, values += VECTORS)
                accumulate(width, sums + part * width, weights, values);
        for (; left; left--, weights += width, values += VECTORS) accumulate(width, sums, weights, values);
    }

    UNROLL for (int j = 0; j < width; j++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            UNROLL for (int part = 1; part < parts; part++) sums[j][v] += sums[part * width + j][v];
            out[(start + j) * VECTORS + v] = sums[j][v];
        }
}

/* All channels of one position. Its inputs stay in L1 while the weights stream past. */
static TARGET void multiply(const Product *product, int position, const vec *in, vec *out) {
    for (int start = 0, width; start < product->outputs; start += width) {
        width = tile_width(product->outputs - start);
#define CASE(n) case n: if (n <= TILE) multiply_tile(n <= TILE ? n : 1, product, position, start, in, out); break;
        switch (width) {
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
            CASE(9) CASE(10) CASE(11) CASE(12) CASE(13) CASE(14) CASE(15) CASE(16)
        }
#undef CASE
    }
}

/* Write the layer's output, and the activation's slope for the way back. */
static TARGET void forward(const Product *product, int activation, const vec *in, vec *out, vec *slope) {
    const size_t count = (size_t)product->outputs * VECTORS;
    for (int position = 0; position < product->wiring->positions; position++, out += count, slope += count) {
        multiply(product, position, in, out);
        if (activation == SILU)
            for (size_t i = 0; i < count; i++) {
                vec gate = sigmoid(out[i]), value = out[i] * gate;
                out[i] = value;
                slope[i] = gate + value * (1.0f - gate);
            }
        else
            for (size_t i = 0; i < count; i++) {
                ivec off = activation == RELU ? out[i] <= 0.0f : (ivec){0};
                out[i] = choose(off, splat(0.0f), out[i]);
                slope[i] = choose(off, splat(0.0f), splat(1.0f));
            }
    }
}

/* Turn the slopes of the layer below into its gradient, in place. `row` holds one position. */
static TARGET void backward(const Product *product, const vec *gradient, vec *slope, vec *row) {
    const size_t count = (size_t)product->outputs * VECTORS;
    for (int position = 0; position < product->wiring->positions; position++, slope += count) {
        multiply(product, position, gradient, row);
        for (size_t i = 0; i < count; i++) slope[i] *= row[i];
    }
}
