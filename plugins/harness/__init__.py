"""Runs a plugin on the GPU without TensorRT, for tests, benchmarks and the site check."""
