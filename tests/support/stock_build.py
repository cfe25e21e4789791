"""Builds many small models with TensorRT-RTX in one child process."""

import contextlib
import functools

from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.common.child import Child, ChildFailed, Phase
from trt_fuse.builder.trt.load_backend import import_tensorrt
from trt_fuse.errors import TrtFuseError


class LastingChild(contextlib.AbstractContextManager):
    """Has the signature of `run_in_child`, but loads TensorRT only once."""

    def __init__(self):
        self._child = Child()

    def __call__(self, job, progress=None):
        self._child.start(job)
        while isinstance(news := self._child.receive(), Phase):
            pass
        if isinstance(news, ChildFailed) and "its process" in str(news):  # TensorRT can abort
            self._child.close()
            self._child = Child()
        if isinstance(news, TrtFuseError):
            raise news
        return news.value

    def __exit__(self, *error):
        self._child.close()

    def builds_as_it_is(self, proto, feed):
        """Whether TensorRT-RTX alone builds a model of fixed shapes."""
        try:
            return self(functools.partial(_build, proto.SerializeToString(), feed))
        except ChildFailed:
            return False


@functools.cache
def _builder():
    trt = import_tensorrt(RTX)
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    return trt, logger, trt.Builder(logger)


def _build(model, feed, progress):
    trt, logger, builder = _builder()
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model):
        return False
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[feed[tensor.name].reshape(-1).tolist()] * 3)
    config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config) is not None
