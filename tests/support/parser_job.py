"""A job for `run_in_child` that asks a real ONNX parser about models."""

from trt_fuse.builder.trt.load_backend import import_tensorrt


def parsed(backend, models, progress):
    trt = import_tensorrt(backend)
    from polygraphy.backend import trt as polygraphy

    def parses(model):
        _builder, network = polygraphy.create_network(strongly_typed=True)
        return trt.OnnxParser(network, polygraphy.get_trt_logger()).parse(model)

    return [parses(model) for model in models]
