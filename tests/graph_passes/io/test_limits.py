import os

import onnx
import pytest
from onnx import helper

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.model_io import load_model


@pytest.fixture
def load(model, tmp_path):
    def save_and_load():
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return load_model(tmp_path / "model.onnx").proto

    return save_and_load


def nest(nodes, depth):
    """Appends Ifs that nest `depth` deep. Returns the nodes of the innermost body."""
    for _ in range(depth):  # in place: copying a message is itself limited in depth
        branch = nodes.add(op_type="If").attribute.add(name="then_branch")
        branch.type, branch.g.name = onnx.AttributeProto.GRAPH, "body"
        nodes = branch.g.node
    return nodes


def call(nodes, level):
    nodes.add(op_type=f"f{level}", domain="local")


def add_functions(model, count, calls_each=1):
    """Adds f0, which calls f1, and so on."""
    model.opset_import.append(helper.make_opsetid("local", 1))
    for level in range(count):
        function = model.functions.add(name=f"f{level}", domain="local")
        for _ in range(calls_each if level + 1 < count else 0):
            call(function.node, level + 1)


def test_bodies_may_nest_24_deep(model, load):
    nest(model.graph.node, 24)
    assert load() == model


@pytest.mark.parametrize("depth", [25, 40, 300])  # from about 33, protobuf is the first to refuse
def test_deeper_bodies_are_refused(model, load, depth):
    nest(model.graph.node, depth)
    with pytest.raises(InputError, match="nest more than 24 deep"):
        load()


def test_nesting_adds_up_through_a_function_that_was_measured_before(model, load):
    add_functions(model, 1)
    nest(model.functions[0].node, 20)
    call(model.graph.node, 0)
    call(nest(model.graph.node, 5), 0)
    with pytest.raises(InputError, match="nest more than 24 deep"):
        load()


def test_calls_may_nest_64_deep(model, load):
    add_functions(model, 64)
    call(model.graph.node, 0)
    assert load() == model


@pytest.mark.parametrize("depth", [65, 3000])
def test_deeper_calls_are_refused(model, load, depth):
    add_functions(model, depth)
    call(model.graph.node, 0)
    with pytest.raises(InputError, match="more than 64 deep"):
        load()


@pytest.mark.parametrize("is_called", [True, False])
def test_recursion_is_refused(model, load, is_called):
    add_functions(model, 2)
    call(model.functions[1].node, 0)
    if is_called:
        call(model.graph.node, 0)
    with pytest.raises(InputError, match="recursive"):
        load()


def test_a_small_file_that_inlines_to_too_many_nodes(model, load):
    add_functions(model, 13, calls_each=10)
    call(model.graph.node, 0)
    with pytest.raises(InputError, match=r"1,111,111,111,113 nodes.*limit is 1,000,000"):
        load()


def test_a_file_over_2_gb_is_refused_without_being_read(external):
    os.truncate(external, 2**40)  # sparse
    with pytest.raises(InputError, match=r"limited to 2 GB.*external data"):
        load_model(external)


def test_a_huge_file_of_another_format_is_named(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"GGUF\3\0\0\0")
    os.truncate(path, 2**32)
    with pytest.raises(InputError, match="GGUF"):
        load_model(path)
