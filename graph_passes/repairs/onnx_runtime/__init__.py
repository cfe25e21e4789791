"""Rewrites the operators that ONNX Runtime's optimizers write as standard ones.

Each family of operators has a module of definitions. `rewrite` holds the repair that applies them.
"""
