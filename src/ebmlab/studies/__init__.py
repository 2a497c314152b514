"""This package turns studies and searches into their runs, and into the manifests that list those."""
