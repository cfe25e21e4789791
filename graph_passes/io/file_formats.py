"""Says what a file is when it turns out not to be an ONNX model."""

import re

HEAD_BYTES = 1024
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
LFS_REMEDY = "Run `git lfs pull` in its repository, or download the file itself"

_EXPORT = "Export the model to ONNX"
_EXPORT_WEIGHTS = "Load the weights into their model and export that with torch.onnx.export"
_ORIGINAL = "Pass the ONNX model that it was made from"
_BINARY = "Pass the binary .onnx file"
_UNPACK = "Unpack it and pass the .onnx file inside"

# The first match wins: (pattern at the start of the file, what it is, remedy).
_SIGNATURES = (
    (re.escape(LFS_POINTER), "a Git LFS pointer", LFS_REMEDY),
    (rb"PK\x03\x04.*(data\.pkl|\.pt2|archive_format)", "a PyTorch checkpoint", _EXPORT_WEIGHTS),
    (rb"PK\x03\x04.*\.npy", "a NumPy archive", _EXPORT),
    (rb"\x93NUMPY", "a NumPy array", _EXPORT),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as an older PyTorch checkpoint", _EXPORT_WEIGHTS),
    (rb".{4}\0{4}\{\s*\"", "a safetensors file", _EXPORT_WEIGHTS),
    (rb"GGUF", "a GGUF model", "Export the original PyTorch model to ONNX"),
    (rb"[fpv]trt", "a TensorRT engine", _ORIGINAL),
    (rb"\x89HDF\r\n", "an HDF5 (Keras) file", "Convert it with tf2onnx"),
    (rb".{4}TFL3", "a TensorFlow Lite model", "Convert it with tf2onnx"),
    (rb".{4}ORTM", "a model in ONNX Runtime's ORT format", _ORIGINAL),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd", "a compressed archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\0+\Z", "a file that starts with nothing but zeros", "Download or copy it again"),
    (
        rb"(?i)\s*<(!doctype html|html|head)",
        "an HTML page",
        "Download the file itself, not the page that shows it",
    ),
    (rb"\s*[\[{]\s*[\"\[\]{}]", "a JSON file", _BINARY),
    (rb"[^\0-\x08\x0e-\x1f]+\Z", "a text file", _BINARY),
)


def other_format(head: bytes) -> tuple[str, str] | None:
    """Names the format of a file that starts with `head`, and a remedy; None if it is unknown."""
    for pattern, name, remedy in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            return name, remedy
    return None
