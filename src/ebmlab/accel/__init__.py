"""This private package supports C code, threads, CUDA graphs, prefetching, deferred checks and float16."""
