"""The operator `bmm`."""

from trt_fuse.plugins.ops.bmm.spec import SPEC
from trt_fuse.torch.ops.matmul import MatMul
from trt_fuse.torch.registration import register


@register
class BatchedMatMul(MatMul):
    spec = SPEC

    def check_operands(self) -> None:
        self._check_b(self.a.shape[:-2], "B...,")
