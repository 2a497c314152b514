/* The memory of one thread, which holds its own packed copy of the weights, and the values of one block. */

typedef struct {
    Product forward, backward;
    vec *slopes; /* the activation's slopes, which the backward pass turns into the gradient */
} Stage;

typedef struct {
    size_t size; /* the number of coordinates of one chain */
    Stage *stages;
    vec *x, *scratch[2]; /* the layers write to the two scratch arrays in turn */
    int32_t *targets;    /* [position][patch]: the coordinate that the first layer reads, or -1 on padding */
    int failed;
} Workspace;

/* Each array is its own allocation, so that a sanitizer sees an overrun. */
static void *allocate(Workspace *work, size_t bytes) {
    void *memory;
    if (!posix_memalign(&memory, 64, bytes)) return memory;
    work->failed = 1;
    return NULL;
}

/* Allocate `count` zeros for each chain of a block, plus `spare` vectors for loops that work in whole groups. */
static vec *allocate_values(Workspace *work, size_t count, size_t spare) {
    const size_t bytes = (count * VECTORS + spare) * sizeof(vec);
    vec *values = allocate(work, bytes);
    return values ? memset(values, 0, bytes) : NULL;
}

/* Return the product with its tiles cut and its weights packed. */
static Product prepare(Workspace *work, Product product, const float *weight, size_t input_stride,
                       size_t output_stride, size_t channels) {
    cut_tiles(&product);
    product.weights = allocate(work, product.inputs * product.outputs * product.taps * sizeof(WEIGHT));
    if (product.weights) pack_weights(&product, weight, input_stride, output_stride, channels);
    return product;
}

/* Build the table `targets`, by which the first layer's backward pass adds each patch to the input's gradient. */
static int32_t *find_targets(Workspace *work, const Layer *first) {
    const Wiring *wiring = &first->forward;
    const size_t channels = first->in_channels, patch = channels * first->taps;
    int32_t *targets = allocate(work, wiring->positions * patch * sizeof(int32_t));
    if (!targets) return NULL;
    memset(targets, -1, wiring->positions * patch * sizeof(int32_t));
    for (int position = 0; position < wiring->positions; position++)
        for (int r = wiring->first_run[position]; r < wiring->first_run[position + 1]; r++) {
            const Run run = wiring->runs[r];
            for (size_t i = 0; i < run.length * channels; i++)
                targets[position * patch + run.slot * channels + i] = run.source * channels + i;
        }
    return targets;
}

static void close_workspace(const Chain *chain, Workspace *work) {
    for (Stage *stage = work->stages; stage < work->stages + chain->depth; stage++)
        free(stage->forward.weights), free(stage->backward.weights), free(stage->slopes);
    free(work->stages), free(work->targets), free(work->x), free(work->scratch[0]), free(work->scratch[1]);
}

/* Allocate the workspace and pack the weights. Return 0 if memory ran out. */
static int open_workspace(const Chain *chain, Workspace *work) {
    const Layer *first = chain->layers;
    *work = (Workspace){.size = (size_t)first->in_channels * first->backward.positions};
    if (!(work->stages = allocate(work, chain->depth * sizeof(Stage)))) return 0;

    const size_t patch = (size_t)first->in_channels * first->taps;
    size_t widest = work->size;
    for (int i = 0; i < chain->depth; i++) {
        const Layer *layer = chain->layers + i;
        const size_t in = layer->in_channels, out = layer->out_channels, taps = layer->taps;
        const size_t units = out * layer->forward.positions;
        const Product up = {&layer->forward, in, out, taps, layer->bias};
        const Product down = i ? (Product){&layer->backward, out, in, taps} : (Product){&POINTWISE, out, patch, 1};
        work->stages[i] = (Stage){prepare(work, up, layer->weight, taps, in * taps, out),
                                  prepare(work, down, layer->weight, in * taps, taps, in),
                                  allocate_values(work, units, GROUP)};
        if (units > widest) widest = units;
    }
    work->targets = find_targets(work, first);
    work->x = allocate_values(work, work->size, 0);
    for (int i = 0; i < 2; i++) work->scratch[i] = allocate_values(work, widest, 2 * GROUP);
    if (work->failed) close_workspace(chain, work);
    return !work->failed;
}
