"""What must hold for any graph of elementwise ops."""

import random

import numpy as np
import onnx
import pytest

from support.graphs import feed_for, run
from support.host_bodies import HostBodies
from support.random_groups import SIZES, random_model
from trt_fuse.graph_passes import DOMAIN, expand, fuse
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.pointwise.contraction import Contraction
from trt_fuse.graph_passes.pointwise.ops import UNPARSABLE
from trt_fuse.graph_passes.pointwise.programs import structure_of
from trt_fuse.graph_passes.view import copy_of, open_view

SEEDS = range(24)


def groups_in(fused):
    return [node for node in open_view(fused).nodes if node.domain == DOMAIN]


@pytest.mark.parametrize("fusion", ["pointwise", "pointwise_needed"])
def test_fusing_keeps_the_results_and_leaves_nothing_unparsable(fusion):
    sites = 0
    for seed in SEEDS:
        model = random_model(seed)
        fused, report = fuse(model, [fusion])
        onnx.checker.check_model(fused.proto, full_check=True)
        assert UNPARSABLE.isdisjoint(node.op_type for node in fused.proto.graph.node), seed
        left = {name for node in fused.proto.graph.node if not node.domain for name in node.output}
        casts = {node.output[0] for node in fused.proto.graph.node if node.op_type == "Cast"}
        assert (left - casts).isdisjoint(name for site in report.fused for name in site.replaces)
        for sizes in (SIZES, {"N": 1, "M": 2}):
            feed = feed_for(model, sizes)
            for got, want in zip(run(expand(fused), feed), run(model, feed), strict=True):
                np.testing.assert_array_equal(got, want, f"seed {seed}", strict=True)
        sites += len(report.fused)
    assert sites > len(SEEDS) / 2


def test_each_kernel_gives_its_sites_outputs_in_the_broadcast_shape_of_its_inputs(tmp_path):
    models = [fuse(random_model(seed), ["pointwise"])[0] for seed in SEEDS[:12]]
    groups = [groups_in(fused) for fused in models]
    kernel = HostBodies([structure_of(node) for nodes in groups for node in nodes], tmp_path)
    assert any(len(node.outputs) > 1 for nodes in groups for node in nodes)
    for fused, nodes in zip(models, groups, strict=True):
        graph, feed = fused.proto.graph, feed_for(fused, SIZES)
        graph.output.extend(graph.value_info)
        tensors = feed | dict(
            zip((v.name for v in graph.output), run(expand(fused), feed), strict=True)
        )
        for node in nodes:
            results = kernel(structure_of(node), [tensors[value.name] for value in node.inputs])
            for got, value in zip(results, node.outputs, strict=True):
                np.testing.assert_allclose(got, tensors[value.name], 1e-6, strict=True)


def shuffled_and_renamed(model, rng):
    proto = copy_of(model).proto
    graph, names = proto.graph, {}
    for item in (*graph.input, *graph.output, *graph.initializer):
        item.name = names.setdefault(item.name, f"n{rng.random()}")
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.setdefault(name, f"n{rng.random()}") for name in side]
    graph.node.sort(key=lambda _: rng.random())
    return Model(proto, model.folder), names


def test_a_groups_structure_depends_on_neither_names_nor_order():
    compared = 0
    for seed in SEEDS:
        model = random_model(seed)
        other, names = shuffled_and_renamed(model, random.Random(seed))
        by_nodes = []
        for version, renaming in ((model, names), (other, {})):
            fused, report = fuse(version, ["pointwise"])
            texts = {node.name: node.attrs["definition"] for node in groups_in(fused)}
            by_nodes.append(
                {
                    frozenset(renaming.get(name, name) for name in site.replaces): texts[site.node]
                    for site in report.fused
                }
            )
        for nodes in by_nodes[0].keys() & by_nodes[1].keys():
            assert by_nodes[0][nodes] == by_nodes[1][nodes], seed
            compared += 1
    assert compared > 2 * len(SEEDS)


def test_a_merge_is_refused_exactly_when_a_path_would_come_back():
    outcomes = set()
    for seed in range(100):
        rng = random.Random(seed)
        edges = {tuple(sorted(rng.sample(range(20), 2))) for _ in range(28)}
        graph, alive = Contraction(20, edges), set(range(20))
        while len(alive) > 3 and rng.random() < 0.97:
            chosen = set(rng.sample(sorted(alive), rng.choice([2, 3])))
            outside = {b for a, b in edges if a in chosen} - chosen
            for _ in alive:
                outside |= {b for a, b in edges if a in outside} - chosen
            comes_back = any(a in outside and b in chosen for a, b in edges)
            kept = graph.merge(chosen)
            assert (kept is None) == comes_back, seed
            outcomes.add(comes_back)
            if kept is not None:
                alive -= chosen - {kept}
                edges = {tuple(kept if v in chosen else v for v in edge) for edge in edges}
    assert outcomes == {True, False}
