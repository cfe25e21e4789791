"""Times repair, fuse and expand on growing graphs. Exits 1 unless time is linear in nodes.

python benchmarks/pass_scaling.py [--nodes 1000 16000] [--pointwise] [--opt-in]
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import onnx.parser

from trt_fuse.graph_passes import FUSIONS, expand, fuse, repair
from trt_fuse.graph_passes.fusions.registry import OPT_IN
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import nested_nodes

MAX_GROWTH = 2.0  # of the time for a node, from the smallest graph to the largest

_BLOCK = """t{i} = Transpose<perm=[0,2,1]>(x{i}) n{i} = LayerNormalization(t{i}, g)
    r{i} = Add(n{i}, t{i}) x{j} = Transpose<perm=[0,2,1]>(r{i})"""
# Each is one step from x{i} to x{j}, and invites a different kind of quadratic walk.
STEPS = {
    "residual blocks": _BLOCK,
    "one shared Transpose": """n{i} = LayerNormalization(t, g) b{i} = Transpose<perm=[0,2,1]>(n{i})
        x{j} = Add(x{i}, b{i})""",
    "one shared LogSoftmax": """m{i} = Mul(lp, x{i}) s{i} = ReduceSum(m{i})
        x{j} = Add(x{i}, s{i})""",
    "a stack of sums": """n{i} = LayerNormalization(x{i}, w) x{j} = Add(x{i}, n{i})""",
    "a chain of activations": "a{i} = Tanh(x{i}) m{i} = Mul(a{i}, x{i}) x{j} = Add(m{i}, x{i})",
    "loss nodes": "l{i} = SoftmaxCrossEntropyLoss(x{i}, k) x{j} = Add(x{i}, l{i})",
    "projected losses": """h{i} = Transpose<perm=[0,2,1]>(x{i}) p{i} = MatMul(h{i}, table)
        q{i} = Transpose<perm=[0,2,1]>(p{i}) l{i} = SoftmaxCrossEntropyLoss(q{i}, k)
        x{j} = Add(x{i}, l{i})""",
    "attention, one mask": """h{i} = Transpose<perm=[0,2,1]>(x{i}) s{i} = MatMul(x{i}, h{i})
        m{i} = Add(s{i}, table) p{i} = Softmax(m{i}) v{i} = MatMul(p{i}, x{i})
        x{j} = Add(x{i}, v{i})""",
    "a chain of Casts": "x{j} = Cast<to=1>(x{i}) u{i} = Log(x{j})",
    "branches": """x{j} = If(c) <then_branch = yes () => (float[N,4,W] a{i}) {{ a{i} = Neg(x{i}) }},
        else_branch = no () => (float[N,4,W] b{i}) {{ b{i} = Abs(x{i}) }}>""",
    "function calls": "x{j} = local.Block(x{i}, g)",
}


def model_of(step: str, count: int) -> Model:
    steps = "\n".join(step.format(i=i, j=i + 1) for i in range(count))
    function = f"""<domain: "local", opset_import: ["" : 17]>
        Block (x0, g) => (x1) {{ {_BLOCK.format(i=0, j=1)} }}"""
    text = f"""<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        main (float[N,4,W] x0, int64[N,W] k, bool c, float[4] g, float[5] w, float[4,4] table)
        => (float[N,4,W] x{count}) {{
            t = Transpose<perm=[0,2,1]>(x0) lp = LogSoftmax<axis=1>(x0) {steps}
        }} {function if "local." in step else ""}"""
    return Model(onnx.parser.parse_model(text), Path())


def node_count(model: Model) -> int:
    sizes = {function.name: len(function.node) for function in model.proto.functions}
    return sum(sizes.get(node.op_type, 1) for node in nested_nodes(model.proto.graph.node))


def timed(work: Callable[[Model], Model], model: Model) -> tuple[Model, float]:
    start = time.process_time()
    result = work(model)
    return result, time.process_time() - start


def microseconds_a_node(step: str, nodes: int, fusions: list[str]) -> list[float]:
    per_step = node_count(model_of(step, 2)) - node_count(model_of(step, 1))
    model = model_of(step, nodes // per_step)
    count, times = node_count(model), []
    for work in (lambda m: repair(m)[0], lambda m: fuse(m, fusions)[0], expand):
        model, seconds = timed(work, model)
        times.append(1e6 * seconds / count)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 16000])
    parser.add_argument("--pointwise", action="store_true", help="fuse every pointwise group too")
    parser.add_argument("--opt-in", action="store_true", help="apply the opt-in fusions too")
    options = parser.parse_args()
    sizes, fusions = sorted(options.nodes), [*FUSIONS, *["pointwise"] * options.pointwise]
    fusions += [fusion.name for fusion in OPT_IN if options.opt_in]
    print(f"{'graph':24}{'nodes':>8}{'repair':>8}{'fuse':>8}{'expand':>8}   (CPU µs a node)")
    superlinear = []
    for name, step in STEPS.items():
        totals = []
        for nodes in sizes:
            times = microseconds_a_node(step, nodes, fusions)
            totals.append(sum(times))
            print(f"{name:24}{nodes:8}" + "".join(f"{t:8.0f}" for t in times), flush=True)
        if totals[-1] > MAX_GROWTH * totals[0]:
            superlinear.append(name)
    print(f"Not linear: {', '.join(superlinear)}" if superlinear else "Linear on every graph.")
    return bool(superlinear)


if __name__ == "__main__":
    sys.exit(main())
