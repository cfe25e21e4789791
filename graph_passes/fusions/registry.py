"""One file a fusion. Where two match the same nodes, the earlier in `ALL` wins."""

from trt_fuse.graph_passes.fusions import (
    add_layernorm,
    geglu,
    groupnorm,
    linear_cross_entropy,
    matmul,
    softmax,
    softmax_cross_entropy,
    transpose,
    transpose_layernorm,
)

ALL = (
    transpose_layernorm.FUSION,
    softmax_cross_entropy.FUSION,
    groupnorm.FUSION,
    add_layernorm.FUSION,
    geglu.FUSION,
    linear_cross_entropy.FUSION,
)
# TensorRT has good kernels for these, so they must be named, and get only what `ALL` leaves.
OPT_IN = (softmax.FUSION, matmul.DENSE, matmul.BATCHED, transpose.FUSION)
