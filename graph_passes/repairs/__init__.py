"""Rewrites that keep a model's values and make it valid ONNX, or importable by TensorRT.

Each repair is a `Rule` at the top level of a module here. The driver finds them all.
"""
