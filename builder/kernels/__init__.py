"""A user's own CUDA kernel: how it is declared, found and turned into a program."""
