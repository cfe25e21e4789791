"""The operators `transpose_layernorm` and `transpose_layernorm_with_transposed`."""

from torch import Tensor

from trt_fuse.plugins.ops.transpose_layernorm.spec import SPEC
from trt_fuse.torch.call import OpCall, TensorType
from trt_fuse.torch.normalization import check_parameters, is_hwc8
from trt_fuse.torch.registration import register


@register
class TransposeLayerNorm(OpCall):
    spec = SPEC

    x: Tensor
    gamma: Tensor
    beta: Tensor
    epsilon: float = SPEC.defaults["epsilon"]

    def check_operands(self) -> None:
        check_parameters(self, self.x.shape[1])

    def results(self) -> list[TensorType]:
        images, channels, *pixels = self.x.shape
        return [TensorType((images, *pixels, channels), self.x.dtype)] * self.output_count

    def reads_hwc8(self) -> bool:
        return is_hwc8(self.x)


@register
class TransposeLayerNormWithTransposed(TransposeLayerNorm):
    name = "transpose_layernorm_with_transposed"
    output_count = 2
