/* The Langevin chain. Each instruction set includes this once, with its own SAMPLE, TARGET, WIDTH and TILE. */
#include <stdlib.h>

#include "kernel.h"
#include "vector.h"
#include "noise.h"
#include "layers.h"

typedef struct {
    Product forward, backward;
    vec *slope; /* of the activation; the backward pass leaves the gradient here */
} Stage;

typedef struct {
    Stage *stages;
    vec *x, *outputs[2]; /* layers write to the two outputs in turn */
} Workspace;

static void *take(char *memory, size_t *used, size_t bytes) {
    void *start = memory ? memory + *used : NULL;
    *used += (bytes + 63) / 64 * 64;
    return start;
}

/* Carve the workspace out of `memory` and pack the weights. With NULL, only measure it. */
static size_t lay_out(const Chain *chain, char *memory, Workspace *work) {
    const size_t value = BLOCK * sizeof(float);
    const size_t size = (size_t)chain->layers->in_channels * chain->layers->backward.positions;
    size_t used = 0, widest = size;
    work->stages = take(memory, &used, chain->depth * sizeof(Stage));
    work->x = take(memory, &used, (size + 1) * value); /* noise comes in pairs */
    for (int i = 0; i < chain->depth; i++) {
        const Layer *layer = chain->layers + i;
        const int in = layer->in_channels, out = layer->out_channels, taps = layer->taps;
        const size_t units = (size_t)out * layer->forward.positions;
        const size_t weights = sizeof(float) * in * out * taps;
        Stage stage = {{&layer->forward, in, out, taps, NULL, layer->bias},
                       {&layer->backward, out, in, taps, NULL, NULL},
                       take(memory, &used, units * value)};
        stage.forward.weights = take(memory, &used, weights);
        stage.backward.weights = take(memory, &used, weights);
        if (units > widest) widest = units;
        if (!memory) continue;
        pack_weights(&stage.forward, layer->weight, taps, (size_t)in * taps);
        pack_weights(&stage.backward, layer->weight, (size_t)in * taps, taps);
        work->stages[i] = stage;
    }
    for (int i = 0; i < 2; i++) work->outputs[i] = take(memory, &used, widest * value);
    return used;
}

INLINE vec confine(const Chain *chain, vec x) {
    if (chain->reflect) {
        const float period = 2 * (chain->high - chain->low), rounder = 12582912.0f;
        vec offset = x - chain->low;
        offset -= period * (offset / period + rounder - rounder);
        x = choose((x < chain->low) | (x > chain->high), chain->low + (vec)((uvec)offset << 1 >> 1), x);
    }
    return clamp(x, chain->low, chain->high);
}

static TARGET void add_noise(const Chain *chain, float noise, int step, int64_t first_chain, size_t size, vec *x) {
    uvec lanes = {0};
    for (int lane = 0; lane < WIDTH; lane++) lanes[lane] = (uint32_t)first_chain + lane;
    for (size_t pair = 0; 2 * pair < size; pair++, x += 2 * VECTORS)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            vec a, b;
            normal_pair(chain->seed, step, lanes + (uint32_t)(v * WIDTH), (uint32_t)pair, &a, &b);
            x[v] = confine(chain, x[v] + noise * a);
            x[VECTORS + v] = confine(chain, x[VECTORS + v] + noise * b);
        }
}

static TARGET void descend(const Chain *chain, float step_size, const Workspace *work) {
    const Stage *stages = work->stages;
    const int top = chain->depth - 1;
    for (int i = 0; i <= top; i++)
        forward(&stages[i].forward, chain->layers[i].activation, i ? work->outputs[(i - 1) % 2] : work->x,
                work->outputs[i % 2], stages[i].slope);

    vec *row = work->outputs[0], *x = work->x;
    for (int v = 0; v < VECTORS; v++) stages[top].slope[v] *= chain->sign;
    for (int i = top; i > 0; i--) backward(&stages[i].backward, stages[i].slope, stages[i - 1].slope, row);

    const Product *to_input = &stages[0].backward;
    for (int position = 0; position < to_input->wiring->positions; position++) {
        multiply(to_input, position, stages[0].slope, row);
        for (int i = 0; i < to_input->outputs * VECTORS; i++, x++) {
            vec gradient = clamp(row[i], -chain->grad_clip, chain->grad_clip);
            *x = confine(chain, *x - step_size * gradient);
        }
    }
}

/* Between the caller's [chain][channel][position] and the block's [position][channel][chain]. */
static void transpose(const Layer *input, float *rows, int count, float *block, int into_block) {
    for (int lane = 0; lane < count; lane++)
        for (size_t channel = 0; channel < (size_t)input->in_channels; channel++)
            for (size_t position = 0; position < (size_t)input->backward.positions; position++, rows++) {
                float *value = block + (position * input->in_channels + channel) * BLOCK + lane;
                if (into_block) *value = *rows;
                else *rows = *value;
            }
}

TARGET int SAMPLE(const Chain *chain, float *x, int64_t first, int64_t last) {
    Workspace work;
    void *memory;
    if (posix_memalign(&memory, 64, lay_out(chain, NULL, &work))) return 1;
    lay_out(chain, memory, &work);

    const size_t size = (size_t)chain->layers->in_channels * chain->layers->backward.positions;
    for (; first < last; first += BLOCK) {
        const int count = last - first < BLOCK ? (int)(last - first) : BLOCK;
        memset(work.x, 0, (size + 1) * BLOCK * sizeof(float));
        transpose(chain->layers, x + first * size, count, (float *)work.x, 1);
        double share = 1;
        for (int step = 0; step < chain->steps; step++) {
            add_noise(chain, chain->noise * (chain->tied ? __builtin_sqrt(share) : 1), step, first, size, work.x);
            descend(chain, chain->step_size * share, &work);
            share = share * chain->ratio + chain->increment;
            if (share < 0) share = 0;
        }
        transpose(chain->layers, x + first * size, count, (float *)work.x, 0);
    }
    free(memory);
    return 0;
}
