"""A typed onnx-graphsurgeon view of a model, and the tools that edit the model through it."""
