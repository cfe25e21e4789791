"""Reads and writes ONNX files, and walks what they hold."""
