"""A transpose. `perm` lists the axes with commas, as in "0,2,1"."""

from trt_fuse.plugins.spec import Array, Attribute, OpSpec


def _reference(x: Array, *, perm: str) -> list[Array]:
    return [x.transpose([int(axis) for axis in perm.split(",")])]


SPEC = OpSpec(
    name="transpose",
    plugin="Permute",
    attributes={"perm": Attribute("")},  # the plugin refuses this default, so it must be given
    min_rank=1,
    reference=_reference,
    opt_in=True,
)
