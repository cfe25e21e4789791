"""Which optimization profile runs a set of inputs."""

import numpy as np
import pytest

from trt_fuse.builder.trt.profiles import Ranges, profiles_holding

PREFILL = Ranges({"ids": ((1, 1), (1, 512), (4, 2048)), "past": ((0,), (0,), (2048,))})
DECODE = Ranges({"ids": ((1, 1), (8, 1), (32, 1)), "past": ((1,), (512,), (4096,))})


@pytest.mark.parametrize(
    ("ids", "past", "expected"),
    [
        ((1, 300), (0,), [0]),
        ((16, 1), (100,), [1]),
        ((1, 1), (100,), [1, 0]),
        ((1, 1), (0,), [0]),
        ((4, 2048), (2048,), [0]),
        ((16, 300), (100,), []),
        ((1, 300), (4096,), []),  # each input is in some profile, but not in the same one
        ((1,), (100,), []),
    ],
)
def test_the_profile_with_the_nearest_opt_shapes_comes_first(ids, past, expected):
    inputs = {"ids": ids, "past": past}
    assert profiles_holding([PREFILL, DECODE], inputs, {}) == expected


def test_of_equal_profiles_the_first_is_taken():
    inputs = {"ids": (8, 1), "past": (5,)}
    assert profiles_holding([PREFILL, DECODE, DECODE], inputs, {}) == [1, 2]


@pytest.mark.parametrize(("size", "expected"), [([-1, 3], [0]), ([-1, 40], [1]), ([2, 3], [])])
def test_the_values_of_a_shape_tensor_choose_too(size, expected):
    profiles = [
        Ranges({"size": ((2,),) * 3}, {"size": ((-1, low), (-1, low), (-1, high))})
        for low, high in ((1, 8), (9, 64))
    ]
    inputs = {"size": np.array(size)}
    assert profiles_holding(profiles, {"size": (2,)}, inputs) == expected
