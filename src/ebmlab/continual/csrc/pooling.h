/* max_pool(conv3x3(x), 2) and its gradients. A cell is the 2 × 2 outputs that pool into one.
 * The including file defines TARGET, WIDTH, the names FORWARD and BACKWARD, and what fits in its registers. */
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); i++)

typedef float vec __attribute__((vector_size(4 * WIDTH), aligned(4)));

/* pooling.py mirrors this. Channels come last in every array, and the convolution keeps their number.
 * Any number of threads call a pass with one job, and each takes parts until none is left. */
typedef struct {
    int64_t images, channels, height, width, parts;
    const float *x, *weight; /* x has been through the ReLU */
    float *pooled;           /* for the backward pass, its gradient */
    int64_t *winners;        /* positions in the convolution's output */
    const float *bias;
    float *to_x, *to_weight; /* to_weight has a copy for each part, so threads cannot change a sum */
    int64_t parts_taken;
} Job;

static inline int64_t take_part(Job *job) { return __atomic_fetch_add(&job->parts_taken, 1, __ATOMIC_RELAXED); }
static inline int least(int a, int b) { return a < b ? a : b; }

#include "gradients.h"
#include "winograd.h"
