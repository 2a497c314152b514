"""The Langevin chain as one call into C, for plain stacks of convolutions and linear layers."""
