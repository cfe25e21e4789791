"""Shapes of operands that share their last axis, and broadcast along the others."""

from itertools import zip_longest

from torch.fx.experimental.symbolic_shapes import statically_known_true

from trt_fuse.torch.call import Call, Shape, TensorType


def broadcast_type(call: Call, *names: str) -> TensorType:
    """Returns the type of `x`, once it is broadcast against those of `names` that are given."""
    tensors = call.tensors()
    shapes = [tensors[name].shape[::-1] for name in ("x", *names) if name in tensors]
    columns = zip_longest(*shapes, fillvalue=1)
    sizes = [next((size for size in column if not _is_one(size)), 1) for column in columns]
    return TensorType(sizes[::-1], tensors["x"].dtype)


def check_broadcast(call: Call, *names: str) -> None:
    """Requires those of `names` that are given to broadcast with `x` and with each other."""
    tensors = call.tensors()
    result: Shape = broadcast_type(call, *names).shape
    for name in (name for name in names if name in tensors):
        shape, need = tensors[name].shape, f"{name} with x's last axis, and others that broadcast"
        call.require(shape[-1] == tensors["x"].shape[-1], need)
        for size, wanted in zip(shape[::-1], result[::-1], strict=False):
            call.require(_is_one(size) or size == wanted, need)


def _is_one(size: int) -> bool:
    # PyTorch makes a size of 1 static, so a symbolic size needs no guard.
    return bool(statically_known_true(size == 1))
