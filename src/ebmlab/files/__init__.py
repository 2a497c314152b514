"""Private support for reading and writing files. Nothing here imports torch."""
