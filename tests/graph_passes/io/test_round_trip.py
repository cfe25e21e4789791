"""What is loaded and saved again is the same model, wherever its weights lie."""

import errno
import os
import resource
import shutil

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.graph_passes.io.external_data import is_external
from trt_fuse.graph_passes.io.model_io import Model, load_model, read_tensor, save_model
from trt_fuse.graph_passes.io.proto_walk import all_tensors


def weights(model):
    return {t.name: read_tensor(t, model.folder).tobytes() for t in all_tensors(model.proto)}


def assert_computes(path, model):
    x = np.arange(20, dtype=np.float32)[None]
    weight, bias = map(numpy_helper.to_array, model.graph.initializer[:2])
    (y,) = onnxruntime.InferenceSession(str(path)).run(["y"], {"x": x})
    np.testing.assert_allclose(y, x @ weight + bias, atol=1e-4)


def test_a_model_without_external_data_is_saved_byte_for_byte(model, tmp_path, files_on_disk):
    model.metadata_props.add(key="licence", value="MIT")
    unknown_field = b"\xf8\x3f\x07"  # as a newer ONNX might write
    content = model.SerializeToString() + unknown_field
    source, copy = tmp_path / "source.onnx", tmp_path / "copy.onnx"
    source.write_bytes(content)
    save_model(load_model(source), copy)
    assert files_on_disk() == {source: content, copy: content}


def test_big_tensors_stay_on_disk_and_tiny_ones_are_read(external, model):
    loaded = load_model(external)
    weight, bias = loaded.proto.graph.initializer
    assert bias == model.graph.initializer[1]
    assert read_tensor(weight, loaded.folder).tobytes() == model.graph.initializer[0].raw_data
    assert is_external(weight)
    assert not weight.raw_data


def test_saved_in_a_second_folder_and_run_from_a_third(external, model, tmp_path, monkeypatch):
    second, third = tmp_path / "second", tmp_path / "third"
    second.mkdir()
    third.mkdir()
    monkeypatch.chdir(external.parent)
    loaded = load_model(external.relative_to(external.parent))
    monkeypatch.chdir(third)
    save_model(loaded, (tmp_path / "third/../second/copy.onnx").relative_to(third))
    shutil.rmtree(external.parent)
    moved = second.rename(tmp_path / "moved")
    assert sorted(path.name for path in moved.iterdir()) == ["copy.onnx", "copy.onnx.data"]
    assert_computes("../moved/copy.onnx", model)
    onnx.checker.check_model(moved / "copy.onnx")


def test_saved_over_the_files_that_it_came_from(external, model, tmp_path):
    path = tmp_path / "copy.onnx"
    save_model(load_model(external), path)
    loaded = load_model(path)
    extra = numpy_helper.from_array(np.arange(500), "extra")
    loaded.proto.graph.initializer.insert(0, extra)
    before = weights(loaded)
    save_model(loaded, path)
    assert weights(loaded) == weights(load_model(path)) == before
    assert_computes(path, model)


def test_one_file_a_tensor_in_a_subfolder(model, tmp_path):
    expected = weights(Model(model, tmp_path))
    (tmp_path / "parts").mkdir()
    for tensor in model.graph.initializer:
        (tmp_path / "parts" / tensor.name).write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, f"./parts/{tensor.name}")  # no length
        tensor.ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    save_model(load_model(tmp_path / "model.onnx"), tmp_path / "copy.onnx")
    assert weights(load_model(tmp_path / "copy.onnx")) == expected


def test_a_hugging_face_cache_of_links(external, model, tmp_path):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    for index, link in enumerate([external, external.with_name("weights.bin")]):
        link.symlink_to(link.rename(blobs / str(index)))
    save_model(load_model(external), tmp_path / "copy.onnx")
    assert_computes(tmp_path / "copy.onnx", model)


def test_tied_weights_are_stored_once(external, tmp_path):
    loaded = load_model(external)
    loaded.proto.graph.initializer.append(loaded.proto.graph.initializer[0])
    loaded.proto.graph.initializer[-1].name = "tied"
    save_model(loaded, tmp_path / "copy.onnx")
    assert (tmp_path / "copy.onnx.data").stat().st_size == 1600
    assert weights(load_model(tmp_path / "copy.onnx")) == weights(loaded)


@pytest.mark.parametrize(
    "dtype",
    [np.bool_, np.float16, np.int64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4],
    ids=lambda dtype: dtype.__name__,
)
@pytest.mark.parametrize("storage", ["raw", "typed"])
def test_every_type_moves_to_aligned_external_data(external, tmp_path, dtype, storage):
    values = (np.arange(4097) % 7).astype(dtype)
    tensor = numpy_helper.from_array(values, "extra")
    if storage == "typed":
        tensor = helper.make_tensor("extra", tensor.data_type, values.shape, values)
    loaded = load_model(external)
    loaded.proto.graph.initializer.append(tensor)
    save_model(loaded, tmp_path / "copy.onnx")
    stored = load_model(tmp_path / "copy.onnx").proto.graph.initializer[-1]
    assert onnx.external_data_helper.ExternalDataInfo(stored).offset == 4096
    read_back = numpy_helper.to_array(onnx.load(tmp_path / "copy.onnx").graph.initializer[-1])
    np.testing.assert_array_equal(read_back, values, strict=True)


def test_strings_and_empty_tensors_stay_in_the_model(external, tmp_path):
    extras = [
        numpy_helper.from_array(np.array(["word"] * 1000, object), "words"),
        helper.make_tensor("nothing", onnx.TensorProto.FLOAT, [0, 3], []),
    ]
    loaded = load_model(external)
    loaded.proto.graph.initializer.extend(extras)
    save_model(loaded, tmp_path / "copy.onnx")
    assert load_model(tmp_path / "copy.onnx").proto.graph.initializer[2:] == extras


def test_external_tensors_are_found_wherever_they_are_kept(external, tmp_path):
    loaded = load_model(external)
    proto = loaded.proto
    attribute = proto.graph.node[0].attribute.add(name="holder")
    function = proto.functions.add(name="f", domain="local")
    places = [
        attribute.t,
        attribute.tensors.add(),
        attribute.sparse_tensor.values,
        attribute.sparse_tensors.add().values,
        attribute.g.initializer.add(),
        attribute.graphs.add().node.add().attribute.add().t,
        proto.graph.sparse_initializer.add().values,
        function.attribute_proto.add().t,
        function.node.add().attribute.add().t,
        proto.training_info.add().algorithm.initializer.add(),
    ]
    for place in places:
        place.CopyFrom(proto.graph.initializer[0])
    save_model(loaded, tmp_path / "copy.onnx")
    content = (tmp_path / "copy.onnx").read_bytes()
    assert b"weights.bin" not in content
    assert content.count(b"copy.onnx.data") == len(places) + 1


def test_copying_between_file_systems(external, model, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(os, "copy_file_range", refuse, raising=False)
    save_model(load_model(external), tmp_path / "copy.onnx")
    assert_computes(tmp_path / "copy.onnx", model)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("weights.bin", "holds the model's weights"),
        ("taken.onnx", r"taken\.onnx\.data: it is a folder"),
        ("x" * 250 + ".onnx", "too long"),
        (os.fsdecode(b"caf\xe9.onnx"), "not UTF-8"),
    ],
    ids=["the weights", "a folder", "long", "latin-1"],
)
def test_a_bad_destination_changes_nothing(external, files_on_disk, name, expected):
    external.with_name("taken.onnx").write_text("an earlier result")
    external.with_name("taken.onnx.data").mkdir()
    before = files_on_disk()
    with pytest.raises(InputError, match=expected):
        save_model(load_model(external), external.with_name(name))
    assert files_on_disk() == before


def test_weights_that_vanish_after_loading(external, tmp_path):
    loaded = load_model(external)
    external.with_name("weights.bin").unlink()
    with pytest.raises(InputError, match=r"Cannot save.*is missing"):
        save_model(loaded, tmp_path / "copy.onnx")
    with pytest.raises(InputError, match=r"'weight'.*is missing"):
        read_tensor(loaded.proto.graph.initializer[0], loaded.folder)


def test_running_out_of_space_keeps_the_earlier_files(external, tmp_path, files_on_disk):
    for name in ("copy.onnx", "copy.onnx.data"):
        (tmp_path / name).write_text(f"the earlier {name}")
    loaded, before = load_model(external), files_on_disk()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(TrtFuseError, match="Free some space"):
            save_model(loaded, tmp_path / "copy.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_on_disk() == before
