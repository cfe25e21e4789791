"""Quantizes a model's large matrix products to FP8, after its conversion to 16 bits.

NVIDIA's ModelOpt (0.49) doesn't suit this as an extra. Its ONNX quantizer loads every weight into
memory, and quantizes to INT8 through ONNX Runtime before it rewrites the scales for FP8, so a 24 GB
model needs several copies of itself. Its `onnx` extra also pins onnx to 1.21, installs
onnxruntime-gpu over onnxruntime, and brings CuPy and PyTorch. Its exports build as they are.
"""
