"""Converts an FP32 model to FP16 or BF16, before it is fused.

The converters in ONNX Runtime and onnxconverter-common know no BF16, clip what overflows, and hold
every weight in memory. ModelOpt's needs PyTorch.
"""
