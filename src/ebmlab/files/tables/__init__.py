"""Readers of tables in ARFF, CSV, LIBSVM and npz files."""
