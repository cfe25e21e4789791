"""Whatever a file holds, loading it gives a model or an InputError that says what is wrong."""

import contextlib
import gzip
import io
import json
import lzma
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
from google.protobuf import json_format, text_format
from onnx import helper

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.model_io import load_model, read_tensor

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 3438354725\n"


def refusal(path):
    with pytest.raises(InputError) as caught:
        load_model(path)
    message = str(caught.value)
    assert message.startswith(f"Cannot load {path}: ")
    assert "\n" not in message
    return message.removeprefix(f"Cannot load {path}: ")


@pytest.fixture
def refusal_of(tmp_path):
    def refuse(content):
        path = tmp_path / "model.onnx"
        path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
        return refusal(path)

    return refuse


def written_by(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def zip_of(name):
    def write(buffer):
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(name, "content")

    return written_by(write)


def safetensors():
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(4)


OTHER_FORMATS = {
    "Git LFS pointer.*git lfs pull": LFS_POINTER,
    "a PyTorch checkpoint.*torch.onnx.export": zip_of("model/data.pkl"),
    "pickle": pickle.dumps({"weight": [1.0]}),
    "safetensors": safetensors(),
    "NumPy array": written_by(lambda buffer: np.save(buffer, np.ones(3))),
    "NumPy archive": written_by(lambda buffer: np.savez(buffer, x=np.ones(3))),
    "zip archive.*Unpack": zip_of("model.onnx"),
    "gzip archive": gzip.compress(b"model"),
    "compressed archive": lzma.compress(b"model"),
    "tar archive": tarfile.TarInfo("model.onnx").tobuf(),
    "GGUF": b"GGUF\3\0\0\0",
    "TensorRT engine": b"ftrt\0\0\0\0\xf0\0",
    "TensorRT engine.*made from": b"vtrt\0\0\0\0\xf0\0",
    "Keras.*tf2onnx": b"\x89HDF\r\n\x1a\n\0\0",
    "TensorFlow Lite": b"\x1c\0\0\0TFL3\x14\0",
    "ORT format": b"\x14\0\0\0ORTM\0\0",
    "HTML page": b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "JSON": b'{"error": "Entry not found"}',
    "text file": b"Entry not found",
    "zeros": bytes(5000),
    "damaged, or not an ONNX model": b"\xff\x01\x02\xff" * 100,
    "is empty": b"",
}


@pytest.mark.parametrize("expected", OTHER_FORMATS)
def test_other_formats_are_named(tmp_path, expected):
    (tmp_path / "model.onnx").write_bytes(OTHER_FORMATS[expected])
    with pytest.raises(InputError, match=expected):
        load_model(tmp_path / "model.onnx")


@pytest.mark.parametrize("to_text", [json_format.MessageToJson, text_format.MessageToString])
def test_onnx_written_as_text(model, refusal_of, to_text):
    assert "Pass the binary .onnx file" in refusal_of(to_text(model).encode())


def test_paths_that_are_not_files(tmp_path):
    assert "no such file" in refusal(tmp_path / "absent.onnx")
    (tmp_path / "link.onnx").symlink_to("absent.onnx")
    assert "broken link" in refusal(tmp_path / "link.onnx")
    (tmp_path / "loop").symlink_to("loop")
    assert "symbolic links" in refusal(tmp_path / "loop")
    os.mkfifo(tmp_path / "pipe")
    assert "pipe" in refusal(tmp_path / "pipe")
    assert "too long" in refusal(tmp_path / ("x" * 300))


def test_a_folder_suggests_the_model_inside(external):
    assert f"such as {external}" in refusal(external.parent)


def test_a_cut_at_any_byte_is_called_truncated(model, refusal_of):
    content = model.SerializeToString()
    for length in range(1, len(content)):
        assert "truncated" in refusal_of(content[:length]), length


def test_a_domain_without_an_opset(model, refusal_of):
    model.graph.node[0].domain = "acme"
    assert "no opset for the domain 'acme'" in refusal_of(model)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"data_type": 1, "dims": [3], "raw_data": bytes(8)}, "(8 bytes.*need 12|doesn't fit)"),
        ({"data_type": 1, "dims": [3], "float_data": [1, 2]}, "doesn't fit"),
        ({"data_type": 1, "dims": [3], "int64_data": [1, 2, 3]}, "doesn't fit"),
        ({"data_type": 1, "dims": [2**40]}, "doesn't fit"),
        ({"data_type": 1, "dims": [-1], "raw_data": bytes(4)}, r"shape \[-1\]"),
        ({"data_type": 1, "dims": [-1], "float_data": [1]}, r"shape \[-1\]"),
        ({"data_type": 99, "dims": [1], "raw_data": bytes(4)}, "unknown type 99"),
        ({"dims": [1], "float_data": [1]}, "unknown type 0"),
    ],
)
@pytest.mark.parametrize("place", ["initializer", "attribute"])
def test_a_tensor_whose_data_does_not_fit(model, tmp_path, fields, expected, place):
    tensor = onnx.TensorProto(name="odd", **fields)
    if place == "initializer":
        model.graph.initializer.append(tensor)
    else:
        model.graph.node.append(helper.make_node("Constant", [], ["odd"], value=tensor))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=f"'odd'.*{expected}"):
        load_model(tmp_path / "model.onnx")
    with pytest.raises(InputError, match=f"'odd'.*{expected}"):
        read_tensor(tensor, tmp_path)


@pytest.mark.parametrize("name", [b"product", b"MatMul", b"affine", b"bias", b"batch", b"author"])
def test_text_that_is_not_utf8(model, refusal_of, name):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model.metadata_props.add(key="author", value="")
    assert "not UTF-8" in refusal_of(model.SerializeToString().replace(name, b"\xff" + name[1:]))


def test_no_damaged_byte_raises_anything_else(external):
    content, loaded = external.read_bytes(), 0
    for position in range(len(content)):
        for byte in (0x00, 0x2F, 0x7F, 0xFF, content[position] ^ 1):
            external.write_bytes(content[:position] + bytes([byte]) + content[position + 1 :])
            with contextlib.suppress(InputError):
                load_model(external)
                loaded += 1
    assert 0 < loaded < 5 * len(content)


def set_reference(path, key, value):
    """Changes one entry of the weight's reference to its external data."""
    proto = onnx.load(path, load_external_data=False)
    next(e for e in proto.graph.initializer[0].external_data if e.key == key).value = value
    path.write_bytes(proto.SerializeToString())


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: data.unlink(), "is missing. Copy it there"),
        (lambda data: data.write_bytes(b""), "has 0 bytes and needs 1,680"),
        (lambda data: os.truncate(data, 1679), "is truncated"),
        (lambda data: data.write_bytes(LFS_POINTER), "git lfs pull"),
        (lambda data: data.unlink() or os.mkfifo(data), "is missing"),
        (lambda data: data.unlink() or data.symlink_to(data.name), "is missing"),
    ],
)
def test_bad_external_data(external, damage, expected):
    data = external.with_name("weights.bin")
    damage(data)
    assert str(data) in refusal(external)
    assert expected in refusal(external)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("location", "", "names no external data file"),
        ("location", "a\0b", "names no external data file"),
        ("location", "x" * 300, "can't be read"),
        ("offset", "-1", "'-1' as its external data offset"),
        ("offset", "9" * 5000, "as its external data offset"),
        ("offset", "9" * 19, "is truncated"),
        ("length", "1e3", "'1e3' as its external data length"),
        ("length", "1596", "need 1,600"),
    ],
    ids=lambda text: text[:10].replace("\0", ""),
)
def test_a_bad_reference(external, key, value, expected):
    set_reference(external, key, value)
    assert expected in refusal(external)


@pytest.mark.parametrize(
    "location",
    ["../private.bin", "sub/../../private.bin", "{absolute}", "link.bin", "linked/private.bin"],
)
def test_external_data_outside_the_folder_is_refused(external, tmp_path, location):
    private = tmp_path / "private.bin"
    private.write_bytes(bytes(2000))
    external.with_name("link.bin").symlink_to(private)
    external.with_name("linked").symlink_to(tmp_path)
    set_reference(external, "location", location.format(absolute=private))
    assert "not a path inside the model's folder" in refusal(external)
