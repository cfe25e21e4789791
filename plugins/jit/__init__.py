"""Kernels that are compiled for a model, and carried in its engine by the CompiledKernel plugin."""
