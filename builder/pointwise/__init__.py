"""Lowers a pointwise group to the CUDA source of its kernel."""
