"""A Resize whose scales were converted to another float type along with the model."""

import numpy as np
import pytest

from support.graphs import model_of, run
from support.repaired import repaired_unrun

FORMS = {
    "initializer": (18, 'y = Resize(x, "", scales)'),
    "cast": (13, 's = Cast<to=10>(wide) y = Resize(x, "", s)'),
    "empty beside sizes": (11, "y = Resize(x, none, none, sizes)"),
    "opset 10": (10, "y = Resize(x, scales)"),
    "upsample": (9, "y = Upsample(x, scales)"),
}


@pytest.mark.parametrize("form", FORMS)
def test_fp16_scales_keep_their_meaning(form):
    opset, body = FORMS[form]
    model = model_of(
        f"(float16[1,1,2,2] x) => (float16[1,1,4,4] y) {{ {body} }}",
        opset,
        scales=np.float16([1, 1, 2, 2]),
        wide=np.float32([1, 1, 2, 2]),
        none=np.float16([]),
        sizes=np.array([1, 1, 4, 4]),
    )
    x = np.arange(4, dtype=np.float16).reshape(1, 1, 2, 2)
    (y,) = run(repaired_unrun(model, "resize_scales").reference, {"x": x})
    np.testing.assert_array_equal(y, x.repeat(2, 2).repeat(2, 3), strict=True)
