/* The interface of the Langevin kernel. library.py mirrors these structures. */
#ifndef EBMLAB_KERNEL_H
#define EBMLAB_KERNEL_H

#include <stdint.h>

/* Chains run in blocks, one chain a vector lane, so no layer needs a shuffle. */
#define BLOCK 16

enum { IDENTITY, RELU, SILU };

/* Consecutive source positions that meet consecutive kernel slots. */
typedef struct {
    int32_t source, slot, length;
} Run;

/* One direction of a layer. Stride, padding and dilation are all in these tables. */
typedef struct {
    int32_t positions;        /* that this direction writes */
    const int32_t *first_run; /* position p sums runs[first_run[p]] up to runs[first_run[p + 1]] */
    const Run *runs;
    const int32_t *tap_of_slot;
} Wiring;

typedef struct {
    int32_t in_channels, out_channels, taps, activation;
    const float *weight; /* [out_channels][in_channels][taps] */
    const float *bias;   /* or NULL */
    Wiring forward, backward;
} Layer;

typedef struct {
    const Layer *layers;
    int32_t depth, steps;
    float sign; /* the energy is sign times the last layer's output */
    float step_size, noise, grad_clip, low, high;
    uint64_t seed;
    int32_t reflect, tied; /* flags: the walls fold a chain back; the noise follows the step size */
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

/* How many of (portable, avx2, avx512) this processor can run. */
int ebmlab_instruction_sets(void);

#endif
