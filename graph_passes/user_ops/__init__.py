"""Finds the sites of an op that a user has defined as an ONNX function."""
