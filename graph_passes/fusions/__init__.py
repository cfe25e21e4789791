"""One file for each op, with its pattern, check, rewrite and definition in standard ONNX."""
