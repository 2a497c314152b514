"""The native backend runs a whole Langevin chain in one call into C.

It serves plain stacks of convolutions and linear layers, in float32 on the CPU.

- tracing.py reads an energy's layers by watching one forward pass.
- wiring.py turns each layer's shape into the index tables that the C code follows.
- kernel.py decides whether the C code would be faster than PyTorch, and calls it.
- library.py loads the compiled library, and mirrors its structures.
- csrc/ has the C code. Start reading at chain.h.
"""
