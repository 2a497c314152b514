"""What runs and studies leave on disk: records, manifests, and the index of a runs folder."""
