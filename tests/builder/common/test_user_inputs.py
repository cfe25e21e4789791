import io
import json

import ml_dtypes
import numpy as np
import pytest
from polygraphy.json import to_json

from trt_fuse import InputError
from trt_fuse.builder.common.signature import ModelInput
from trt_fuse.builder.common.user_inputs import read_inputs

INPUTS = [ModelInput("x", np.dtype("float16"), ("n", 2)), ModelInput("ids", np.dtype("int32"), ())]
FEED = {"x": np.array([[0.5, -2.0]]), "ids": np.array(7)}
PLAIN = json.dumps({name: array.tolist() for name, array in FEED.items()}, indent=1)


def archive(save=np.savez, **changes):
    content = io.BytesIO()
    save(content, **FEED | changes)
    return content.getvalue()


def read(tmp_path, content, inputs=INPUTS):
    path = tmp_path / "inputs.any"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_inputs(path, inputs)


SPELLINGS = {
    "npz": archive(),
    "compressed npz": archive(np.savez_compressed),
    "big-endian, Fortran order": archive(x=np.asfortranarray(FEED["x"], ">f4")),
    "whole floats for integers": archive(ids=7.0),
    "Polygraphy": to_json([FEED]),
    "Polygraphy, no list": to_json(FEED),
    "Polygraphy, BOM and CRLF": "\ufeff" + to_json([FEED]).replace("\n", "\r\n"),
    "Polygraphy, UTF-16": to_json([FEED]).encode("utf-16"),
    "nested lists": PLAIN,
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_gives_the_values_in_the_models_types(tmp_path, content):
    (feed,) = read(tmp_path, content)
    np.testing.assert_array_equal(feed["x"], np.float16([[0.5, -2]]), strict=True)
    np.testing.assert_array_equal(feed["ids"], np.array(7, np.int32), strict=True)


def test_several_feeds_keep_their_order_in_a_file_or_a_folder(tmp_path):
    feeds = [FEED | {"ids": np.array(number)} for number in range(3)]
    assert [feed["ids"] for feed in read(tmp_path, to_json(feeds))] == [0, 1, 2]
    for number in (2, 0, 1):
        (tmp_path / f"{number:010}.json").write_text(to_json(feeds[number]))
    assert [feed["ids"] for feed in read_inputs(tmp_path, INPUTS)] == [0, 1, 2]


def test_bf16_survives_numpys_untyped_archive(tmp_path):
    values = np.array([[1.5, -3e30]], ml_dtypes.bfloat16)
    inputs = [ModelInput("x", values.dtype, (1, 2)), INPUTS[1]]
    (feed,) = read(tmp_path, archive(x=values), inputs)
    assert (feed["x"].dtype, feed["x"].tobytes()) == (values.dtype, values.tobytes())


REFUSED = {
    "the file is empty": b" \n",
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "doesn't name its array": archive(lambda file, x, ids: np.save(file, x)),
    "it is damaged": archive()[:-40],
    "holds more than numbers": archive(x=np.array([{}], object)),
    "not valid JSON": PLAIN[:-3],
    "gives 'ids' twice": '{"x": [[1, 2]], "ids": 1, "ids": 2}',
    "can't be decoded": '{"x": {"array": "AAAA", "polygraphy_class": "ndarray"}, "ids": 1}',
    "doesn't map the inputs' names": "[[1, 2]]",
    "the model's inputs are 'x', 'ids'": archive(extra=1),
    "'x' is not an array": '{"x": [[1, 2], [3]], "ids": 1}',
    "'x' holds something other than numbers": '{"x": [["1", "2"]], "ids": 1}',
    "'ids' holds something other than numbers": '{"x": [[1, 2]], "ids": null}',
    "shape [2], but the model declares [n,2]": archive(x=[1, 2]),
    "holds 7.5": archive(ids=7.5),
    "holds 4294967296": archive(ids=2**32),
    "holds 70000.0": archive(x=[[1, 7e4]]),
}


@pytest.mark.parametrize(("cause", "content"), REFUSED.items(), ids=REFUSED)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path, cause, content):
    with pytest.raises(InputError, match=r"inputs\.any") as error:
        read(tmp_path, content)
    assert cause in str(error.value)


def test_a_path_with_no_inputs_is_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_inputs(tmp_path / "absent.npz", INPUTS)
    with pytest.raises(InputError, match=r"no \.json files"):
        read_inputs(tmp_path, INPUTS)
