"""The benchmark cases, peers and targets of `bmm`."""

from dataclasses import replace

from numpy.typing import DTypeLike

from trt_fuse.bench.case import FP16, Case, Shape
from trt_fuse.bench.cases.matmul import matmul
from trt_fuse.plugins.ops.bmm.spec import SPEC


def bmm(shape: Shape, dtype: DTypeLike) -> Case:
    return replace(matmul(shape, dtype), fusion=SPEC.name, op=SPEC.plugin, batched=2)


CASES = [bmm((64, 512, 64, 512), FP16)]
