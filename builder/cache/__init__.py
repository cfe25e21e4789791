"""The on-disk cache of engines and compiled kernels, keyed by everything that affects them."""
