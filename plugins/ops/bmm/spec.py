"""Multiplies each matrix of `a` by its own matrix of `b`."""

from dataclasses import replace

from trt_fuse.plugins.ops.matmul import spec as matmul

SPEC = replace(matmul.SPEC, name="bmm", plugin="BatchedMatMul", min_rank=3)
