"""Private support for speed: C code, threads, CUDA graphs, prefetching, deferred checks and float16."""
