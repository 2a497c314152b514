"""Studies and searches: from their definitions to their runs, and to the manifests that list those."""
