"""Fuses connected elementwise ops into groups, and generates a CUDA kernel for each."""
