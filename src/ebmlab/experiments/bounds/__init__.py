"""The bounds experiment."""
