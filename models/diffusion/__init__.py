"""Builds the engines of a diffusion pipeline, and swaps them into diffusers.

`families` says which parts a pipeline has, and nothing else depends on a part's name. Only
the modules that export, load or run a part import PyTorch, so ONNX folders build without it.
"""
