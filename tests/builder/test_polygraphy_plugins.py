"""Our fusions under Polygraphy's own `plugin list`, `match` and `replace`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import polygraphy.tools
import pytest
import yaml
from polygraphy.logger import G_LOGGER

from support.graphs import assert_same_results, feed_for, model_of, ops_of, vector
from support.heads import LOSS, head
from trt_fuse import models
from trt_fuse.builder import polygraphy_plugins
from trt_fuse.builder.polygraphy_plugins import adapter, folders
from trt_fuse.builder.polygraphy_plugins.sites import OFFERED, fuse_sites
from trt_fuse.graph_passes import DOMAIN, expand, fuse, repair
from trt_fuse.graph_passes.io.model_io import Model, load_model
from trt_fuse.graph_passes.io.proto_walk import model_nodes

ROOT = Path(__file__).parents[2]
FOLDER = Path(polygraphy_plugins.__file__).parent

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:polygraphy")


class Workspace:
    """A model in a folder, and Polygraphy's command line on it."""

    def __init__(self, folder, model, capsys):
        self.folder, self.original, self._capsys = folder, model, capsys
        self.plugin_dir = FOLDER
        onnx.save(model.proto, folder / "model.onnx")

    def run(self, tool, *options, status=0):
        words = ["plugin", tool, self.folder / "model.onnx", "--plugin-dir", self.plugin_dir]
        with G_LOGGER.verbosity(G_LOGGER.INFO):
            actual = polygraphy.tools.main([*map(str, words), *options])
        output = "".join(self._capsys.readouterr())
        assert actual == status, output
        return output

    def match(self, *options):
        """Returns config.yaml's entries by plugin."""
        self.run("match", *options)
        entries = yaml.safe_load_all((self.folder / "config.yaml").read_text())
        return {entry["name"]: entry for entry in entries}

    def write(self, entries):
        (self.folder / "config.yaml").write_text(yaml.dump_all(entries))

    def replace(self, entries):
        """Returns the replaced model, once it has proved valid and equal to the original."""
        self.write(entries)
        self.output = self.run("replace")
        replaced = load_model(self.folder / "replaced.onnx")
        assert_is_equivalent(replaced, self.original)
        return replaced


@pytest.fixture
def workspace(tmp_path, capsys):
    return lambda model: Workspace(tmp_path, model, capsys)


def assert_is_equivalent(replaced, original):
    onnx.checker.check_model(replaced.proto, full_check=True)
    assert (DOMAIN, 1) in {(opset.domain, opset.version) for opset in replaced.proto.opset_import}
    for side in ("input", "output"):
        names = ([v.name for v in getattr(m.proto.graph, side)] for m in (replaced, original))
        assert next(names) == next(names)
    feed = feed_for(original, {"h": 4, "w": 6})
    assert_same_results(repair(original)[0], expand(replaced), feed)


def plugins_of(model):
    """Whole nodes, so that names, domain, attributes and the order of tensors all count."""
    return {node.name: node for node in model_nodes(model.proto) if node.domain == DOMAIN}


def assert_is_as_fuse_writes_it(replaced, original, fusions=tuple(OFFERED)):
    fused, _ = fuse(repair(original)[0], fusions)
    assert plugins_of(replaced) == plugins_of(fused) != {}
    assert sorted(ops_of(replaced)) == sorted(ops_of(fused))


def test_the_folders_are_those_that_the_list_of_ops_generates():
    found = {path: path.read_text() for path in FOLDER.glob("*/pattern.py")}
    assert found == folders.pattern_files(), f"Run `python -m {folders.__name__}`."
    assert {path.parent.name for path in found} == set(OFFERED)


@pytest.mark.slow
def test_the_manual_s_commands_fuse_the_sample_unet(tmp_path):
    manual = (ROOT / "docs/polygraphy.md").read_text()
    commands = re.search("```sh\n(.*?)```", manual, re.DOTALL)[1]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", commands],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    original, replaced = (load_model(tmp_path / name) for name in ("unet.onnx", "fused.onnx"))
    assert len(plugins_of(replaced)) == 37
    assert_is_as_fuse_writes_it(replaced, original)
    assert_is_equivalent(replaced, original)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_sample_language_model(workspace, tmp_path, dynamic):
    space = workspace(Model(models.language_model(dynamic=dynamic), tmp_path))
    assert_is_as_fuse_writes_it(space.replace(space.match().values()), space.original)


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/data/*.onnx")), ids=lambda path: path.stem)
def test_real_exports(workspace, path):
    space = workspace(load_model(path))
    assert_is_as_fuse_writes_it(space.replace(space.match().values()), space.original)


@pytest.fixture
def blocks(workspace):
    return workspace(load_model(ROOT / "tests/data/blocks_dynamo_23_dynamic.onnx"))


def test_list_counts_the_sites_and_writes_nothing(blocks):
    counts = dict(re.findall(r"'(\w+)': (\d+)", blocks.run("list").partition("matched:")[2]))
    assert counts == dict.fromkeys(OFFERED, "0") | {
        "groupnorm": "2",
        "add_layernorm": "1",
        "geglu": "2",
    }
    assert [path.name for path in blocks.folder.iterdir()] == ["model.onnx"]


def test_include_chooses_fusions(blocks):
    replaced = blocks.replace(blocks.match("--include", "geglu").values())
    assert_is_as_fuse_writes_it(replaced, blocks.original, ["geglu"])


def test_the_config_s_order_and_repeats_make_no_difference(blocks):
    entries = [e | {"instances": e["instances"][::-1] * 2} for e in blocks.match().values()]
    assert_is_as_fuse_writes_it(blocks.replace(entries[::-1]), blocks.original)


def test_replace_takes_two_passes_however_many_sites_there_are(blocks, monkeypatch):
    entries, passes = blocks.match().values(), []
    monkeypatch.setattr(adapter, "fuse_sites", lambda *args: passes.append(1) or fuse_sites(*args))
    assert (len(plugins_of(blocks.replace(entries))), len(passes)) == (5, 2)


@pytest.mark.parametrize("fusion", ["groupnorm", "add_layernorm", "geglu"])
def test_a_deleted_site_stays_unfused(blocks, fusion):
    entries = blocks.match()
    (result, *_) = entries[fusion]["instances"].pop()["outputs"]
    replaced = blocks.replace(entries.values())
    assert len(plugins_of(replaced)) == 4
    before, after = (
        next(node for node in model.proto.graph.node if result in node.output)
        for model in (blocks.original, replaced)
    )
    assert (after.op_type, after.input) == (before.op_type, before.input)


def two_norms(rest="", outputs=""):
    text = f"""(float[2,4,3] x) => (float[2,3,4] y, float[2,3,4] z {outputs}) {{
        t = Transpose<perm=[0,2,1]>(x)
        y = LayerNormalization(t, g, b) z = LayerNormalization(t, b, g) {rest}
    }}"""
    return model_of(text, g=vector(4), b=vector(4, seed=2))


def test_the_config_lists_tensors_in_order_and_outside_readers_keep_theirs(workspace):
    space = workspace(two_norms("n = Neg(x) u = Abs(t)", ", float[2,4,3] n, float[2,3,4] u"))
    entries = space.match()
    instances = entries["transpose_layernorm"]["instances"]
    tensors = [(["x", "g", "b"], ["y", "t"]), (["x", "b", "g"], ["z"])]
    assert [(instance["inputs"], instance["outputs"]) for instance in instances] == tensors
    replaced = space.replace(entries.values())
    assert [(node.input, node.output) for node in plugins_of(replaced).values()] == tensors
    assert {n.op_type: n.input for n in replaced.proto.graph.node if n.domain != DOMAIN} == {
        "Neg": ["x"],
        "Abs": ["t"],
    }


def test_a_deleted_site_becomes_an_outside_reader_of_its_neighbour(workspace):
    space = workspace(two_norms())
    entries = space.match()
    del entries["transpose_layernorm"]["instances"][1]
    plugin, norm = space.replace(entries.values()).proto.graph.node
    assert (plugin.output, norm.op_type, norm.input[0]) == (["y", "t"], "LayerNormalization", "t")


def test_a_site_that_a_deleted_one_needs_whole_stays_too_with_a_warning(workspace):
    text = """(float[3,5] x, float[3,5] t) => (float[3] rows, float total, float[3,5] other) {
        lp = LogSoftmax(x) m = Mul(lp, t) r = ReduceSum<keepdims=0>(m, second) rows = Neg(r)
        s = ReduceSum<keepdims=0>(m) total = Neg(s)
        a = Add(x, t) other = LayerNormalization(a, g)
    }"""
    space = workspace(model_of(text, g=vector(5)))
    entries = space.match()
    _, kept = entries["softmax_cross_entropy"]["instances"]
    entries["softmax_cross_entropy"]["instances"] = [kept]
    replaced = space.replace(entries.values())
    assert [node.op_type for node in plugins_of(replaced).values()] == ["AddLayerNorm"]
    assert f"site {kept['attributes']['site']!r} stays unfused" in space.output


def test_a_site_in_one_branch_can_be_deleted(workspace):
    branch = """{0}_branch = {0} () => (float[2,3,4] n) {{
        t = Transpose<perm=[0,2,1]>(x) n = LayerNormalization(t, g, g) }}"""
    text = f"""(float[2,4,3] x, float[4] g, bool c) => (float[2,3,4] y) {{
        y = If(c) <{branch.format("then")}, {branch.format("else")}> }}"""
    space = workspace(model_of(text))
    entries = space.match()
    instances = entries["transpose_layernorm"]["instances"]
    assert [instance["attributes"]["site"] for instance in instances] == ["then/n", "else/n"]
    del instances[0]
    (node,) = space.replace(entries.values()).proto.graph.node
    assert {a.name: [n.op_type for n in a.g.node] for a in node.attribute} == {
        "then_branch": ["Transpose", "LayerNormalization"],
        "else_branch": ["TransposeLayerNorm"],
    }


def test_match_says_why_it_skips_a_site(workspace):
    text = """(float[2,4,3] x) => (float[4,2,3] y) {
        t = Transpose<perm=[1,0,2]>(x) y = LayerNormalization(t, g) }"""
    space = workspace(model_of(text, g=vector(3)))
    assert "transpose_layernorm skips node 'y': the permutation [1, 0, 2]" in space.run("match")
    assert space.match() == {}


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda entry, site: site["attributes"].update(epsilon=0.5), "The attributes of"),
        (lambda entry, site: site["inputs"].reverse(), "are ['x', 'g', 'b'], not ['b', 'g', 'x']"),
        (
            lambda entry, site: site["attributes"].update(site="t"),
            "no transpose_layernorm site 't'",
        ),
        (lambda entry, site: site.pop("attributes"), "no transpose_layernorm site"),
        (lambda entry, site: entry.update(op="Other"), "is TransposeLayerNorm, not Other"),
    ],
    ids=["attribute", "order", "site", "no attributes", "op"],
)
def test_a_config_that_does_not_describe_the_model_is_refused(workspace, edit, words):
    space = workspace(two_norms())
    (entry,) = space.match().values()
    edit(entry, entry["instances"][0])
    space.write([entry])
    output = space.run("replace", status=1)
    assert words in output
    assert "Run `polygraphy plugin match` on this model again" in output
    assert not (space.folder / "replaced.onnx").exists()


def test_an_invalid_model_is_refused_with_its_cause(workspace):
    space = workspace(model_of("(float[2,3] x, float[4] g) => (float[2,3] y) { y = Add(x, g) }"))
    assert "Node 'y' (Add) is invalid" in space.run("match", status=1)


def test_external_weights_can_stay_on_disk(workspace):
    text = """(float[2,64] x) => (float[2,64] y) {
        m = MatMul(x, w) s = Add(m, x) y = LayerNormalization(s, g) }"""
    space = workspace(model_of(text, w=vector(64, 64), g=vector(64)))
    model = onnx.load(space.folder / "model.onnx")
    onnx.save(model, space.folder / "model.onnx", save_as_external_data=True, location="weights")
    space.match("--ignore-external-data")
    space.run("replace", "--ignore-external-data")
    assert (space.folder / "replaced.onnx").stat().st_size < 64 * 64 * 4
    assert_is_equivalent(Model(onnx.load(space.folder / "replaced.onnx"), Path()), space.original)


OTHER_PATTERN = """
def get_plugin_metadata():
    return {"name": "other", "op": "Relu"}

def get_matching_subgraphs(graph):
    return [{"inputs": ["y"], "outputs": ["twice"], "attributes": {}}]
"""


@pytest.mark.parametrize("position", range(3))
def test_another_plugin_may_share_the_folder(workspace, position):
    text = """(float[2,4,3] x, float[2,3,4] r) => (float[2,3,4] z) {
        t = Transpose<perm=[0,2,1]>(x) y = LayerNormalization(t, g, g)
        once = Relu(y) twice = Relu(once)
        s = Add(twice, r) z = LayerNormalization(s, g, g)
    }"""
    space = workspace(model_of(text, g=vector(4)))
    space.plugin_dir = shutil.copytree(FOLDER, space.folder / "plugins")
    (space.plugin_dir / "other").mkdir()
    (space.plugin_dir / "other/pattern.py").write_text(OTHER_PATTERN)
    entries = space.match()
    ordered = [entries["transpose_layernorm"], entries["add_layernorm"]]
    ordered.insert(position, entries["other"])
    assert ops_of(space.replace(ordered)) == ["TransposeLayerNorm", "Relu", "AddLayerNorm"]


@pytest.mark.parametrize(
    "kept",
    [
        ["softmax_cross_entropy", "linear_cross_entropy"],
        ["linear_cross_entropy", "softmax_cross_entropy"],
        ["linear_cross_entropy"],
        ["softmax_cross_entropy"],
    ],
    ids=" ".join,
)
def test_a_projected_loss_is_listed_for_both_plugins_and_the_larger_wins(workspace, kept):
    space = workspace(head(f"p = MatMul(x, w) logits = Add(p, bias) {LOSS}"))
    entries = space.match()
    replaced = space.replace([entries[name] for name in kept])
    assert_is_as_fuse_writes_it(replaced, space.original, kept)
    assert "stays unfused" not in space.output
