"""The Hydra configs, shipped in the wheel as `ebmlab.configs`."""
