"""RMSNorm as a plugin: trt-fuse build model.onnx --kernels kernels.py"""

import trt_fuse

RMS_NORM = trt_fuse.Kernel(
    "rms_norm",
    source="rms_norm.cu",
    definition="""
        <domain: "example", opset_import: ["" : 18]>
        RMSNorm <epsilon: float = 1e-6> (x, weight) => (y) {
            wide = Cast <to = 1> (x)
            last = Constant <value_ints = [-1]> ()
            eps = Constant <value_float: float = @epsilon> ()
            squares = Mul(wide, wide)
            mean = ReduceMean(squares, last)
            padded = Add(mean, eps)
            root = Sqrt(padded)
            unit = Div(wide, root)
            scale = Cast <to = 1> (weight)
            scaled = Mul(unit, scale)
            y = CastLike(scaled, x)
        }
    """,
    patterns=[
        """
        <opset_import: ["" : 23]>
        OneNode (x, weight) => (y) { y = RMSNormalization <epsilon: float = @epsilon> (x, weight) }
        """
    ],
    requires=lambda x, weight: {"a weight for each column": (weight.shape, x.shape[-1:])},
    outputs=lambda x, weight: [x.shape],
    blocks=lambda x, weight: x.size // x.shape[-1].maximum(1),
    # Whole warps, in which each thread holds 64 bytes of the row.
    threads=lambda x, weight: 32 * (x.shape[-1] * x.dtype.itemsize).ceil_div(2048).minimum(32),
    examples=[
        {"x": (dtype, (rows, width)), "weight": (dtype, (width,))}
        for dtype, rows, width in [
            ("float16", 8192, 4096),
            ("bfloat16", 4096, 8192),
            ("float32", 16384, 1024),
            ("float16", 2048, 768),
        ]
    ],
)
