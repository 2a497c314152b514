/* The interface of the Langevin kernel. library.py mirrors these structures, and wiring.py fills the tables.
 *
 * The code uses these terms:
 *   block     BLOCK chains, which one thread advances together.
 *   position  A pixel of a feature map, numbered row by row. A linear layer's output has one position.
 *   tap       A pixel of a convolution's kernel, numbered row by row.
 *   slot      The place of a tap in the packed weights, which may hold the taps in another order.
 *   run       Consecutive input positions that are multiplied by consecutive slots.
 *   slope     The derivative of an activation function at one unit.
 */
#ifndef EBMLAB_KERNEL_H
#define EBMLAB_KERNEL_H

#include <stdint.h>

/* Each chain of a block has its own vector lane, so no layer needs to move values between lanes. */
#define BLOCK 16

enum { IDENTITY, RELU, SILU };

/* A run covers `length` positions from `source` on, and as many slots from `slot` on. */
typedef struct {
    int32_t source, slot, length;
} Run;

/* These tables describe a layer's forward or backward pass, including its stride, padding and dilation. */
typedef struct {
    int32_t positions;        /* how many positions this pass writes */
    const int32_t *first_run; /* position p sums runs[first_run[p]] up to runs[first_run[p + 1]] */
    const Run *runs;
    const int32_t *tap_of_slot;
} Wiring;

typedef struct {
    int32_t in_channels, out_channels, taps, activation;
    const float *weight; /* [out_channels][in_channels][taps] */
    const float *bias;   /* NULL if the layer has none */
    Wiring forward, backward;
} Layer;

typedef struct {
    const Layer *layers;
    int32_t depth, steps;
    float sign; /* the energy is sign times the last layer's output */
    float step_size, noise, grad_clip, low, high;
    uint64_t seed;
    int32_t reflect, tied; /* whether the bounds reflect, and whether the noise falls with the step size */
    double ratio, increment; /* after each step, its share of step_size becomes share * ratio + increment */
} Chain;

typedef struct {
    const Chain *chain;
    float *x; /* [rows][channel][position], advanced in place */
    int64_t rows, rows_taken, rows_done;
} Job;

/* Any number of threads call this with one job, and each takes blocks until none is left.
 * If memory runs out, rows_done stays short of rows. */
typedef void Sampler(Job *job);

Sampler ebmlab_sample_portable, ebmlab_sample_avx2, ebmlab_sample_avx512;

/* Return how many of the builds (portable, avx2, avx512) this processor can run. */
int ebmlab_instruction_sets(void);

#endif
