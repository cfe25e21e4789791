"""Lets TensorRT build an attention that none of its fused kernels covers."""

from typing import Any


def allow_unfused_attention(trt: Any, network: Any) -> None:
    """Marks each attention of a parsed network as decomposable.

    TensorRT still takes a fused kernel where it has one. Where it has none, as for FP32 or an odd
    head size, it builds products and a softmax instead of failing.
    """
    for layer in map(network.get_layer, range(network.num_layers)):
        # By name, as releases from before IAttention lack this member.
        if layer.type.name == "ATTENTION_INPUT":
            layer.__class__ = trt.IAttentionInputLayer  # get_layer may give the base class
            layer.attention.decomposable = True
