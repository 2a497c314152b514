/* The Langevin chain. Read kernel.h for the terms, and then this file from the bottom up.
 *
 * The .c file of each instruction set includes this file once, after it has defined:
 *   SAMPLE  the name of the entry point
 *   TARGET  the function attribute that enables the instruction set
 *   WIDTH   the number of floats in a vector
 *   TILE    the number of output channels whose sums fit in registers
 */
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "vector.h"
#include "noise.h"
#include "product.h"
#include "layers.h"
#include "workspace.h"

/* Bring x back within the bounds. Reflected values are clamped too, as rounding can leave them just outside. */
INLINE vec confine(const Chain *chain, vec x) {
    if (chain->reflect) {
        const float period = 2 * (chain->high - chain->low);
        vec offset = x - chain->low;
        offset -= period * (offset / period + ROUNDER - ROUNDER);
        x = choose((x < chain->low) | (x > chain->high), chain->low + absolute(offset), x);
    }
    return clamp(x, chain->low, chain->high);
}

/* Compute the gradient of the energy at work->x, and leave it in work->scratch[0]. */
static TARGET void differentiate(const Chain *chain, const Workspace *work) {
    const Stage *stages = work->stages;
    const int top = chain->depth - 1;
    for (int i = 0; i <= top; i++)
        forward(&stages[i].forward, chain->layers[i].activation, i ? work->scratch[(i - 1) % 2] : work->x,
                work->scratch[i % 2], stages[i].slopes);
    for (int v = 0; v < VECTORS; v++) stages[top].slopes[v] *= chain->sign;
    for (int i = top; i > 0; i--) backward(&stages[i].backward, stages[i].slopes, stages[i - 1].slopes);
    memset(work->scratch[0], 0, work->size * VECTORS * sizeof(vec));
    backward_to_input(&stages->backward, chain->layers->forward.positions, work->targets, stages->slopes,
                      work->scratch[0]);
}

/* Take all steps for the block of chains in work->x. `first` is the index of its first chain in the batch.
 * `change` holds first a step's noise, and then its gradient. */
static TARGET void run_block(const Chain chain, const Workspace *work, int64_t first) {
    const size_t count = work->size * VECTORS;
    vec *x = work->x, *change = work->scratch[0];
    double share = 1;
    for (int step = 0; step < chain.steps; step++) {
        const float step_size = chain.step_size * share;
        const float noise = chain.tied ? chain.noise * __builtin_sqrt(share) : chain.noise;
        draw_noise(chain.seed, step, first, work->size, change);
        for (size_t i = 0; i < count; i++) x[i] = confine(&chain, x[i] + noise * change[i]);
        differentiate(&chain, work);
        for (size_t i = 0; i < count; i++)
            x[i] = confine(&chain, x[i] - step_size * clamp(change[i], -chain.grad_clip, chain.grad_clip));
        share = share * chain.ratio + chain.increment;
        if (share < 0) share = 0; /* rounding can take a linear schedule just below zero */
    }
}

/* Copy `count` chains between the caller's layout, [chain][channel][position], and the block's layout,
 * [position][channel][chain]. */
static void transpose(const Layer *input, float *rows, int count, float *block, int into_block) {
    for (int lane = 0; lane < count; lane++)
        for (size_t channel = 0; channel < (size_t)input->in_channels; channel++)
            for (size_t position = 0; position < (size_t)input->backward.positions; position++, rows++) {
                float *value = block + (position * input->in_channels + channel) * BLOCK + lane;
                if (into_block) *value = *rows;
                else *rows = *value;
            }
}

/* Claim the next block for this thread, and return the index of its first chain. */
static int64_t take_block(Job *job) { return __atomic_fetch_add(&job->rows_taken, BLOCK, __ATOMIC_RELAXED); }

/* This is the entry point. It runs blocks of chains until none is left. */
void SAMPLE(Job *job) {
    const Chain *chain = job->chain;
    Workspace work;
    int64_t first = take_block(job);
    if (first >= job->rows || !open_workspace(chain, &work)) return;
    for (; first < job->rows; first = take_block(job)) {
        const int count = job->rows - first < BLOCK ? (int)(job->rows - first) : BLOCK;
        memset(work.x, 0, work.size * BLOCK * sizeof(float));
        transpose(chain->layers, job->x + first * work.size, count, (float *)work.x, 1);
        run_block(*chain, &work, first);
        transpose(chain->layers, job->x + first * work.size, count, (float *)work.x, 0);
        __atomic_fetch_add(&job->rows_done, count, __ATOMIC_RELAXED);
    }
    close_workspace(chain, &work);
}
