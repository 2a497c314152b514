/* A 3 × 3 convolution without padding, followed by 2 × 2 max pooling, and its gradients.
 *
 * A "cell" is a 2 × 2 group of the convolution's outputs that is pooled into one value. Its "winner" is the
 * output with the largest value. The forward pass is in winograd.h, and the backward pass in gradients.h.
 *
 * narrow.c and wide.c each compile this code for one instruction set. They first define:
 *   TARGET             the function attribute that selects the instruction set
 *   WIDTH              the number of floats in a vector register
 *   FORWARD, BACKWARD  the names under which the two passes are exported
 *   GROUP              the number of cells that the forward pass computes together
 *   ROWS               the number of kernel rows that the backward pass computes together
 * GROUP and ROWS are chosen so that the running sums fit in the registers. */
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); i++)

typedef float vec __attribute__((vector_size(4 * WIDTH), aligned(4)));

/* The arguments of either pass. `_Job` in pooling.py mirrors this structure.
 *
 * Every array of activations has its channels last, and the convolution has as many outputs as inputs.
 * `height` and `width` are those of x, and are even. A name that starts with "to_" is a gradient.
 *
 * Any number of threads can call a pass with the same job. Each claims work until none is left: single images
 * in the forward pass, and one of `parts` subsets of the images in the backward pass. */
typedef struct {
    int64_t images, channels, height, width, parts;
    const float *x, *weight; /* The ReLU has already been applied to x. */
    float *pooled;           /* The output or, in the backward pass, its gradient. */
    int64_t *winners;        /* Each winner's flat position in the convolution's output. */
    const float *bias;
    float *to_x, *to_weight; /* Each part has its own to_weight, so no sum depends on the threads. */
    int64_t parts_taken;
} Job;

/* Claim the next piece of work for this thread, and return its number. */
static inline int64_t take_part(Job *job) { return __atomic_fetch_add(&job->parts_taken, 1, __ATOMIC_RELAXED); }
static inline int least(int a, int b) { return a < b ? a : b; }

#include "gradients.h"
#include "winograd.h"
