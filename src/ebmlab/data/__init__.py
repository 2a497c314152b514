"""Readers, checked downloads and data sets."""
