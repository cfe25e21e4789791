"""Turns the build options into TensorRT's builder config, and refuses those that it can't apply."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trt_fuse.builder.common import backends
from trt_fuse.builder.common.backends import FIRST_SM_WITH_FP8, RTX, TENSORRT, Backend
from trt_fuse.builder.options import BuildOptions
from trt_fuse.errors import InputError

if TYPE_CHECKING:  # a build from the cache needs only `require_supported`, and no NumPy
    from trt_fuse.builder.trt.parse import Parsed
    from trt_fuse.builder.trt.profiles import Range

AMPERE = (8, 0)


def create_config(
    trt: Any,
    backend: Backend,
    parsed: "Parsed",
    profiles: Sequence[Mapping[str, "Range"]],
    options: BuildOptions,
) -> Any:
    """Returns an IBuilderConfig. A profile gives a shape tensor's values, and others' shapes."""
    from polygraphy.backend import trt as polygraphy

    # Polygraphy's defaults would make the engine slower than stock TensorRT's: it turns TF32
    # off, and asks for detailed NVTX ranges, which cost time in every enqueue.
    config = polygraphy.CreateConfig(
        profiles=[
            polygraphy.Profile(
                # Its keys are patterns.
                {glob.escape(name): polygraphy.ShapeTuple(*sizes) for name, sizes in each.items()}
            )
            for each in profiles
        ],
        tf32=True,
        profiling_verbosity=trt.ProfilingVerbosity.LAYER_NAMES_ONLY,
        builder_optimization_level=options.optimization_level,
        weight_streaming=options.weight_streaming,
        version_compatible=options.version_compatible,
        refittable=options.refittable,
    )(parsed.builder, parsed.network)
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    if options.hardware_compatible and not backend.targets:
        config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
    if options.compute_capability:
        config.num_compute_capabilities = len(options.compute_capability)
        for index, sm in enumerate(options.compute_capability):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), index)
    return config


def require_supported(backend: Backend, options: BuildOptions) -> None:
    """Raises InputError for an option that `backend` can't apply on this machine."""
    if reasons := list(_unsupported(backend, options)):
        raise InputError(" ".join(reasons))


def _unsupported(backend: Backend, options: BuildOptions) -> Iterator[str]:
    title = backend.title
    if options.version_compatible and not backend.has_lean_runtime:
        yield (
            f"--version-compatible puts the lean runtime into the engine, and {title} has none. "
            f"Leave it out, or pass --backend {TENSORRT.name}."
        )
    if options.refittable and isinstance(gpu := backends.find_gpu(), str):
        yield f"{title} builds a --refittable engine only on a GPU, and {gpu}."
    if options.hardware_compatible and not backend.targets:
        gpu = backends.find_gpu()
        if not isinstance(gpu, str) and gpu.compute_capability < AMPERE:
            yield (
                f"{title} builds a --hardware-compatible engine only on Ampere or later, "
                f"and {gpu.name} is older."
            )
    if options.precision == "fp8":
        yield from _without_fp8(backend, options)
    if not options.compute_capability:
        return
    if not backend.targets:
        yield (
            f"--compute-capability needs --backend {RTX.name}, because {title} builds only for the "
            "GPU that it runs on. For other GPUs, pass --hardware-compatible instead."
        )
    elif options.hardware_compatible:
        yield (
            "--compute-capability limits the engine to some GPUs, and --hardware-compatible asks "
            "for all from Ampere on. Pass one of them."
        )
    elif unknown := sorted(set(options.compute_capability) - set(backend.targets)):
        yield (
            f"{title} can't build for --compute-capability {unknown[0]}. "
            f"Choose from {', '.join(map(str, backend.targets))}."
        )


def _without_fp8(backend: Backend, options: BuildOptions) -> Iterator[str]:
    need = "--precision fp8 needs compute capability 8.9 or newer"
    if options.hardware_compatible:
        yield f"{need}, and --hardware-compatible includes Ampere. Pass one of them."
    elif options.compute_capability:
        if (oldest := min(options.compute_capability)) < FIRST_SM_WITH_FP8:
            yield f"{need}, and --compute-capability has {oldest}. Leave it out, or pass fp16."
    elif not isinstance(gpu := backends.find_gpu(), str) and not backends.has_fp8(gpu):
        major, minor = gpu.compute_capability
        elsewhere = ", or --compute-capability 89 for another GPU" * bool(backend.targets)
        yield f"{need}, and {gpu.name} has {major}.{minor}. Pass fp16 or bf16{elsewhere}."
