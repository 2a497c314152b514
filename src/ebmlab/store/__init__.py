"""This package reads and writes what runs and studies leave on disk, such as records and manifests."""
