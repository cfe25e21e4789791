"""Users' own CUDA kernels: declaring, loading and compiling them."""
