"""Explains why TensorRT can't build a model: every obstacle, each with a remedy."""
