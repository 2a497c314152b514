"""Read tables from ARFF, CSV, LIBSVM and npz files."""
