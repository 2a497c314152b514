"""Read and write files for the rest of ebmlab. This package is private. Nothing here imports torch."""
