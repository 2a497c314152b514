"""Private support for speed: compiled code, threads, CUDA graphs, prefetching and deferred checks."""
