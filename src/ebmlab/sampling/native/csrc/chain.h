/* The Langevin chain. Each instruction set includes this once, with its own SAMPLE, TARGET, WIDTH and TILE. */
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "vector.h"
#include "noise.h"
#include "product.h"
#include "layers.h"
#include "workspace.h"

/* Fold back from the walls if they reflect. Even then, rounding can leave a value just outside. */
INLINE vec confine(const Chain *chain, vec x) {
    if (chain->reflect) {
        const float period = 2 * (chain->high - chain->low);
        vec offset = x - chain->low;
        offset -= period * (offset / period + ROUNDER - ROUNDER);
        x = choose((x < chain->low) | (x > chain->high), chain->low + absolute(offset), x);
    }
    return clamp(x, chain->low, chain->high);
}

/* The gradient of the energy at work->x, left in work->scratch[0]. */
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
        if (share < 0) share = 0; /* by rounding */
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

static int64_t take_block(Job *job) { return __atomic_fetch_add(&job->rows_taken, BLOCK, __ATOMIC_RELAXED); }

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
