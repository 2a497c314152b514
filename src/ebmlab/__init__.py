"""Energy-based models: a PyTorch library, and studies that test published claims."""

__version__ = "0.1.0"
