"""TensorRT's messages, as a user gets them."""

import logging

import pytest

from support import builder_jobs
from trt_fuse.builder.common.child import ChildFailed, run_in_child
from trt_fuse.builder.common.tensorrt_log import LOGGER, plain, plain_messages

PLAIN = {
    'Assertion failed: mode == "none": No reduction.': "No reduction",
    "Assertion failed: Version::kOLD == v: It is too old!": "It is too old",
    'Assertion failed: convert(a, &b) && "Bad type."': "Bad type",
    "Assertion failed: inputs.size() == 2": "",
    "false": "",
    "/net/DLA/conv: The kernel is too large.": "/net/DLA/conv: The kernel is too large",
    "Assertion failed: a ? b : c: Too large.": "Too large",
    "terminate called after throwing an instance of 'Bad'\n  what():  No memory": "No memory",
    "Assertion failed: ok(z): No offsets. Please set kUSE_DLA to allow them on DLA.": "No offsets",
    "It is refused. That works only with the DLA.": "It is refused",
    "[a.cpp::f::2] Error Code 2: Internal Error (Assertion !p.q failed.  In f at /s/a.cpp:2)": "",
    "[a.cpp::f::4] Error Code 2: Internal Error (Assertion !x.empty() failed. n has no kernel "
    "In f at /s/a.cpp:4)": "n has no kernel",
    "IBuilder::build: Error Code 4: API Usage Error (ITopKLayer top: top: K is over (3840). "
    "In f at /s/a.cpp:1 In g at /s/a.cpp:2)": "top: K is over (3840)",
    "4: [a.cpp::nvinfer1::f::7] Error Code 4: Internal Error (No memory)": "No memory",
    "K is large. Condition '<' violated: 9 >= 8. In operator() at /s/m.cpp:6 "
    "Instruction: CHECK_LESS 9 8. In run at /s/m.cpp:1": "K is large",
    "Invalid Node - n\nThe cause\n[c.cpp::f::2] Error Code 1: Cuda (cudaError 35: x)": "The cause",
    "importers.cpp:52: The seed is ignored.": "The seed is ignored",
    "ModelImporter.cpp:1071: Make sure input ids has Int64 binding.": "",
}


@pytest.mark.parametrize(("raw", "expected"), PLAIN.items())
def test_a_message_keeps_only_what_a_user_can_act_on(raw, expected):
    assert plain(raw) == expected


def test_a_message_comes_once_wherever_it_was_logged():
    assert plain_messages(["a.cpp:1: Careful.", "false", "b.cpp:2: Careful."]) == ["Careful"]


def test_a_plugins_reason_comes_before_a_flood_of_errors():
    flood = "".join(f"[E] Tactic {number} failed\n" for number in range(20))
    error = ChildFailed("no plan", f"{flood}[trt-fuse] GroupNorm: 3 groups don't divide 8\n")
    assert str(error).startswith("no plan\n  Plugin GroupNorm: 3 groups don't divide 8\n  Tactic 0")


def test_the_log_is_forwarded_while_the_job_runs(caplog, monkeypatch):
    def stop(record):
        raise KeyboardInterrupt(record.getMessage())

    monkeypatch.setattr(LOGGER, "filters", [stop])
    with caplog.at_level(logging.DEBUG, LOGGER.name), pytest.raises(KeyboardInterrupt) as stopped:
        run_in_child(builder_jobs.log_and_stall)
    assert str(stopped.value) == "[V] Timing tactics"
