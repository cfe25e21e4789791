"""Reads and writes ONNX files, and iterates over their contents."""
