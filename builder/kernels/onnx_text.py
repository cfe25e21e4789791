"""Parses a kernel's ONNX definition and patterns, with file and line in each error."""

import os
import re
from collections.abc import Callable

import onnx
import onnx.parser

from trt_fuse.builder.kernels.user_code import LocatedError, Location, Text, read_text
from trt_fuse.graph_passes.user_ops.formula import InvalidFunction

FunctionLike = str | os.PathLike[str] | onnx.FunctionProto


def read_function(
    given: FunctionLike,
    declared_at: Location,
    role: str,
    check: Callable[[onnx.FunctionProto], None],
) -> onnx.FunctionProto:
    text, function = None, onnx.FunctionProto()
    if isinstance(given, onnx.FunctionProto):
        function.CopyFrom(given)
    else:
        text = read_text(given, declared_at, role)
        function = _parse(text, role)
    try:
        check(function)
    except InvalidFunction as flaw:
        place = _location_of(flaw.node, function, text) if text else declared_at
        raise LocatedError(f"The {role} is invalid: {flaw.cause}.", place) from None
    return function


def _parse(text: Text, role: str) -> onnx.FunctionProto:
    try:
        return onnx.parser.parse_function(text.content)
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        message = error.args[0]
        message = message.decode(errors="replace") if isinstance(message, bytes) else str(message)
        position = re.search(r"line: (\d+)", message)
        cause = message.strip().splitlines()[-1].rstrip(". ")
        place = text.place(int(position[1]) if position else 1)
        raise LocatedError(f"The {role} isn't an ONNX function's text: {cause}.", place) from None


def _location_of(node: onnx.NodeProto | None, function: onnx.FunctionProto, text: Text) -> Location:
    """Searches the text for the node, or else the signature: the parser keeps no positions."""
    code = re.sub(r"#.*", "", text.content)
    wanted, skipped = r"=>", 0
    if node is not None and node.output:
        wanted = rf"(?<![\w.]){re.escape(node.output[-1])}\"?\s*=\s*[\w.]*{re.escape(node.op_type)}"
        twins = [n for n in function.node if (n.op_type, n.output) == (node.op_type, node.output)]
        skipped = twins.index(node)
    found = list(re.finditer(wanted, code))[skipped:]
    return text.place(1 + code.count("\n", 0, found[0].start() if found else 0))
