"""The sample models, and the small tracer that writes them as ONNX."""
