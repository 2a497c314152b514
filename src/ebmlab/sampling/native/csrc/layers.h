/* A layer's forward and backward passes. */

/* The passes are not inlined, so that each has all of the registers to itself. */
#define PASS static __attribute__((noinline)) TARGET

/* Apply Swish in place, and write its slopes. This works in whole groups, so it may write up to GROUP vectors
 * past `count`. */
static TARGET void silu(size_t count, vec *values, vec *slopes) {
    for (size_t done = 0; done < count; done += GROUP, values += GROUP, slopes += GROUP) {
        vec gate[GROUP];
        sigmoids(values, gate);
        EACH {
            const vec value = values[i] * gate[i];
            values[i] = value;
            slopes[i] = gate[i] + value * (1.0f - gate[i]);
        }
    }
}

/* Apply ReLU in place, and write its slopes. */
static TARGET void relu(size_t count, vec *values, vec *slopes) {
    for (size_t i = 0; i < count; i++) {
        const ivec off = values[i] <= 0.0f;
        values[i] = choose(off, splat(0.0f), values[i]);
        slopes[i] = choose(off, splat(0.0f), splat(1.0f));
    }
}

/* Write the layer's output, and save the activation's slopes for the backward pass. */
PASS void forward(const Product *product, int activation, const vec *in, vec *out, vec *slopes) {
    const size_t count = product->outputs * VECTORS;
    for (int position = 0; position < product->wiring->positions; position++, out += count, slopes += count) {
        multiply(product, position, in, out, WRITE, NULL);
        if (activation == SILU) silu(count, out, slopes);
        else if (activation == RELU) relu(count, out, slopes);
        else for (size_t i = 0; i < count; i++) slopes[i] = splat(1.0f);
    }
}

/* Backpropagate `gradient` through a layer. The result multiplies the slopes of the layer below in place,
 * which turns them into that layer's gradient. */
PASS void backward(const Product *product, const vec *gradient, vec *slopes) {
    for (int position = 0; position < product->wiring->positions; position++)
        multiply(product, position, gradient, slopes + position * product->outputs * VECTORS, SCALE, NULL);
}

/* Backpropagate through the first layer. An image has too few channels to fill a tile, so `to_patch` treats
 * every tap as a channel. It gives the gradient of the patch that each position read, which is then added to
 * `result` at that patch's coordinates. */
PASS void backward_to_input(const Product *to_patch, int positions, const int32_t *targets,
                            const vec *gradient, vec *result) {
    for (size_t position = 0; position < (size_t)positions; position++)
        multiply(to_patch, 0, gradient + position * to_patch->inputs * VECTORS, result, SCATTER,
                 targets + position * to_patch->outputs);
}
