"""A batched product, with one matrix of `b` for each matrix of `a`. See `matmul` for the rest."""

from trt_fuse.graph_passes.fusions.matmul import product_fusion
from trt_fuse.plugins.ops.bmm.spec import SPEC

FUSION = product_fusion(SPEC, is_batched=True)
