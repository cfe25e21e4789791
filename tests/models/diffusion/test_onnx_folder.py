"""A pipeline that is already ONNX, which needs no PyTorch. Only its inputs are realistic."""

import dataclasses
import json
import shutil
import signal
import subprocess
import sys

import pytest

import trt_fuse
from support.onnx_pipelines import (
    TEXT,
    UNET_INPUTS,
    VAE,
    contents,
    parsed,
    unet,
    write,
    write_pipeline,
)
from trt_fuse import InputError
from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.cli import main, summary
from trt_fuse.models.diffusion.onnx_parts import onnx_parts
from trt_fuse.models.diffusion.other_parts import unbuilt_parts
from trt_fuse.models.diffusion.sizes import profile_of, resolve_sizes
from trt_fuse.models.diffusion.source import find_source
from trt_fuse.models.diffusion.weight_types import choose_types

INDEX = {"unet": ["diffusers", "UNet2DConditionModel"]}


@pytest.fixture
def folder(tmp_path):
    return write_pipeline(tmp_path / "sd")


def unet_profile(folder, inputs=UNET_INPUTS, batch=1, height=None, width=None):
    source = find_source(folder, None, None)
    sizes = resolve_sizes(source, batch, height, width)
    declared = source.family.denoiser.inputs(source, sizes)
    return profile_of("unet", model_inputs(parsed(unet(inputs)).graph), declared)


@pytest.mark.rtx
def test_the_command_builds_every_part_for_the_ranges(folder, tmp_path, monkeypatch, capsys):
    out, triton = tmp_path / "new/engines", tmp_path / "triton"
    words = f"pipeline {folder} -o {out} --batch 1:2:3 --height 256:512:768 --backend rtx"
    monkeypatch.setattr(sys, "argv", ["trt-fuse", *words.split(), f"--triton-repo={triton}"])
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    monkeypatch.setattr(summary, "show_candidates", lambda candidates: print("The candidates"))
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    printed = capsys.readouterr().out
    assert f"Wrote {out}/unet.engine" in printed
    assert printed.count("The candidates") == 3

    expected = {
        ("text_encoder", "input_ids"): [(1, 77), (2, 77), (3, 77)],
        ("unet", "sample"): [(1, 4, 32, 64), (4, 4, 64, 64), (6, 4, 96, 64)],
        ("vae_decoder", "latent_sample"): [(1, 4, 32, 64), (1, 4, 64, 64), (1, 4, 96, 64)],
    }
    for (part, name), shapes in expected.items():
        engine = out / f"{part}.engine"
        profile = read_record(engine).profile
        assert [profile.min[name], profile.opt[name], profile.max[name]] == shapes
        assert (triton / part / "1/model.plan").read_bytes() == engine.read_bytes()
        assert (triton / part / "config.pbtxt").read_text().startswith(f'name: "{part}"')
    assert (triton / "libtrt_fuse_plugins.so").read_bytes() == trt_fuse.plugin_path().read_bytes()
    manifest = json.loads((out / "pipeline.json").read_text())
    assert (manifest["format_version"], manifest["height"]) == (1, [256, 512, 768])
    assert len(list(out.iterdir())) == 2 * len(expected) + 1


@pytest.mark.rtx
def test_a_caller_is_warned_that_triton_refuses_rtx_plans(folder, tmp_path):
    results = trt_fuse.build_pipeline(
        folder, tmp_path / "out", triton_repo=tmp_path / "served", backend="rtx", check=False
    )
    assert "Triton can't load" in results["unet"].warnings[-1]


@pytest.mark.rtx
def test_a_later_parts_failure_keeps_the_old_engines(folder, tmp_path):
    write(folder, {"unet/model.onnx": unet(op="NoSuchOp")})
    write(tmp_path / "out", {"text_encoder.engine": "old", "pipeline.json": "old"})
    before = contents(tmp_path)
    with pytest.raises(InputError, match="NoSuchOp") as raised:
        trt_fuse.build_pipeline(folder, tmp_path / "out", triton_repo=tmp_path / "t", check=False)
    assert "The build of unet failed" in raised.value.__notes__[0]
    assert contents(tmp_path) == before


# The command, which sends itself a signal once the first part is built.
KILLED = """
import os, trt_fuse.builder.parallel.builds as builds, trt_fuse.cli
builds._describe = lambda *given: os.kill(os.getpid(), {number})
trt_fuse.cli.main()
"""


@pytest.mark.rtx
@pytest.mark.parametrize(
    "kill", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_a_killed_build_keeps_the_old_engines(folder, tmp_path, kill):
    out = tmp_path / "out"
    write(out, {"text_encoder.engine": "old", "unet.engine": "old", "pipeline.json": "old"})
    before = contents(out)
    words = ["pipeline", folder, "-o", out, "--backend=rtx", "--no-check"]
    script = KILLED.format(number=int(kill))
    status = subprocess.run([sys.executable, "-c", script, *words], check=False).returncode
    assert status in (-kill, 128 + kill)
    after = contents(out)
    if kill == signal.SIGKILL:  # nothing can remove the hidden drafts
        after = {path: content for path, content in after.items() if ".trt-fuse-" not in str(path)}
    assert after == before


@pytest.mark.slow
@pytest.mark.rtx
def test_the_parts_that_were_built_beside_a_failure_come_from_the_cache(folder, tmp_path):
    options = {"jobs": 2, "check": False, "backend": "rtx"}
    write(folder, {"unet/model.onnx": unet(op="NoSuchOp")})
    with pytest.raises(InputError, match="NoSuchOp") as raised:
        trt_fuse.build_pipeline(folder, tmp_path / "out", **options)
    assert "The cache keeps text_encoder, vae_decoder" in raised.value.__notes__[1]
    assert not (tmp_path / "out").exists()

    write(folder, {"unet/model.onnx": unet()})
    results = trt_fuse.build_pipeline(folder, tmp_path / "out", **options)
    caches = [(part, result.cache) for part, result in results.items()]
    assert caches == [("text_encoder", "hit"), ("unet", "miss"), ("vae_decoder", "hit")]


@pytest.mark.slow
@pytest.mark.rtx
def test_each_export_goes_once_it_is_built(folder, tmp_path, monkeypatch):
    def copy_as_exports(source, sizes, options, scratch, progress):
        for part in source.parts:
            shutil.copytree(folder / part.name, scratch / part.name)
        copies = dataclasses.replace(source, folder=scratch)
        return onnx_parts(copies, sizes, options, scratch, progress)

    monkeypatch.setattr("trt_fuse.models.diffusion.build.onnx_parts", copy_as_exports)
    out, waiting = tmp_path / "out", []

    def progress(phase, fraction):
        if phase.endswith(": built"):
            waiting.append(len(list(out.rglob("model.onnx"))))

    trt_fuse.build_pipeline(folder, out, jobs=3, check=False, progress=progress)
    assert waiting == [2, 1, 0]


@pytest.mark.rtx
def test_without_the_cache_the_first_failure_ends_the_builds(folder, tmp_path):
    write(folder, {"text_encoder/model.onnx": TEXT.replace("Cast<to = 1>", "NoSuchOp")})
    phases = []
    with pytest.raises(InputError, match="NoSuchOp"):
        trt_fuse.build_pipeline(
            folder, tmp_path / "out", cache=False, progress=lambda phase, _: phases.append(phase)
        )
    assert {phase.partition(": ")[0] for phase in phases if ": " in phase} == {"text_encoder"}


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {"batch": 0}, "--batch is 0"),
        ({}, {"batch": "1:4"}, "MIN:OPT:MAX"),
        ({}, {"batch": (2, 1, 4)}, "rising order"),
        ({}, {"width": "big"}, "--width is 'big'"),
        ({}, {"height": "512:520:576"}, "--height has 520. Pass multiples of 64"),
        ({}, {"pipeline": "/not/read", "precision": "fp4"}, "no precision 'fp4'"),
        ({}, {"pipeline": "/not/read", "fusions": "gelu"}, "no fusion named 'gelu'"),
        ({}, {"pipeline": "/not/read", "max_builds": 1}, "--max-builds is 1"),
        ({}, {"pipeline": "/not/read", "rtol": -1}, "--rtol is -1"),
        (
            {"unet/model.onnx": unet(UNET_INPUTS.replace("int64[1]", "int64"))},
            {"triton_repo": "served"},
            "can't serve the scalar 'timestep'",
        ),
        ({"../served/unet/config.pbtxt/x": ""}, {"triton_repo": "served"}, "it is a folder"),
        ({}, {"pipeline": "/not/read", "jobs": 0}, "--jobs is 0"),
        ({}, {"pipeline": "/not/read", "kernels": ["k.py"]}, "Cannot read k.py"),
        ({}, {"timing_cache": "sd/unet/model.onnx"}, "it is the input model"),
        ({}, {"pipeline": "/no/such/folder"}, "There is no folder"),
        ({}, {"pipeline": "/" + "x" * 300}, "File name too long"),
        ({}, {"triton_repo": "x" * 300}, "Cannot write a Triton.*File name too long"),
        ({}, {"pipeline": "sd/unet"}, "holds neither weights"),
        ({}, {"output": "sd/unet/model.onnx"}, "Cannot write in"),
        ({}, {"triton_repo": "sd/unet/model.onnx"}, "Cannot write a Triton"),
        ({"unet/config.json": "[]"}, {}, "not a JSON object"),
        ({"unet/config.json": {"sample_size": "64"}}, {}, "sample_size of unet is '64'"),
        ({"unet/config.json": {"block_out_channels": []}}, {}, "block_out_channels of unet"),
        ({"unet/model.onnx": unet(UNET_INPUTS + ", float[1] hint")}, {}, "has an input 'hint'"),
        ({"unet/model.onnx": unet("float[b, c, h] sample")}, {}, "gives it 4 axes"),
        ({"unet/model.onnx": unet(UNET_INPUTS.replace("8]", "d]"))}, {}, "fixed size on axis 2"),
        ({"unet/w.safetensors": ""}, {}, "Cannot read sd/model_index.json"),
        (
            {"unet/w.safetensors": "", "model_index.json": INDEX | {"text_encoder": ["", "T5"]}},
            {},
            "text_encoder is T5,",
        ),
        (
            {"transformer/w.safetensors": "", "model_index.json": {"transformer": ["", "Sana"]}},
            {},
            "transformer is Sana. Pass a pipeline of Stable Diffusion 1.5, 2 or XL; FLUX",
        ),
        ({}, {"frames": 5}, "makes no videos"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(folder, monkeypatch, files, options, message):
    monkeypatch.chdir(folder.parent)
    write(folder, files)
    before = contents(folder.parent)
    with pytest.raises(InputError, match=message):
        trt_fuse.build_pipeline(**{"pipeline": "sd", "output": "new/out"} | options)
    assert contents(folder.parent) == before


def test_configs_decide_the_default_size_and_the_tokens(folder):
    configs = {
        "unet/config.json": {"sample_size": [96, 48], "in_channels": 9},
        "vae_decoder/config.json": {"block_out_channels": [8, 8]},
        "tokenizer/tokenizer_config.json": {"model_max_length": 20},
    }
    write(folder, configs)
    opt = unet_profile(folder).opt
    assert opt == {"sample": (2, 9, 96, 48), "timestep": (1,), "encoder_hidden_states": (2, 20, 8)}
    assert unet_profile(folder, height=32).opt["sample"] == (2, 9, 16, 48)


def test_an_export_with_fixed_shapes_serves_only_those(folder):
    fixed = "float[2, 4, 64, 64] sample, float timestep"
    assert unet_profile(folder, fixed).min == {"sample": (2, 4, 64, 64), "timestep": ()}
    for option, value in [("batch", "1:1:2"), ("batch", 3), ("height", "512:512:768")]:
        with pytest.raises(InputError, match=f"Change --{option}"):
            unet_profile(folder, fixed, **{option: value})


def test_only_sdxls_vae_is_kept_from_fp16_and_only_if_it_asks(folder):
    def overflows():
        source = find_source(folder, None, None)
        return choose_types(source, source.parts[-1], "fp16").precision is None

    assert not overflows()
    write(folder, {"text_encoder_2/model.onnx": TEXT})
    assert overflows()
    write(folder, {"vae_decoder/config.json": {"force_upcast": False}})
    assert not overflows()


def test_every_model_that_gets_no_engine_is_found(folder):
    assert unbuilt_parts(find_source(folder, None, None)) == {}
    index = {
        "_class_name": "StableDiffusionControlNetPipeline",
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "controlnet": ["diffusers", "MultiControlNetModel"],
        "adapter": ["diffusers", "T2IAdapter"],
        "image_encoder": ["transformers", "CLIPVisionModelWithProjection"],
        "safety_checker": [None, None],
        "requires_safety_checker": False,
        "scheduler": ["diffusers", "PNDMScheduler"],
        "tokenizer": ["transformers", "CLIPTokenizerFast"],
        "feature_extractor": ["transformers", "CLIPImageProcessor"],
    }
    unlisted = {"vae_encoder/model.onnx": VAE, "pytorch_lora_weights.safetensors": ""}
    write(folder, {"model_index.json": index, "tokenizer/merges.txt": "", **unlisted})
    assert unbuilt_parts(find_source(folder, None, None)) == {
        **{name: index[name][1] for name in ("controlnet", "adapter", "image_encoder")},
        "vae_encoder": None,
        "pytorch_lora_weights.safetensors": None,
    }


@pytest.mark.rtx
def test_a_controlnet_is_named_in_the_result_and_the_manifest(folder, tmp_path):
    write(folder, {"model_index.json": {"controlnet": ["diffusers", "ControlNetModel"]}})
    results = trt_fuse.build_pipeline(folder, tmp_path / "out", backend="rtx", check=False)
    assert "of the pipeline: controlnet (ControlNetModel)." in results["unet"].warnings[-1]
    assert json.loads((tmp_path / "out/pipeline.json").read_text())["not_built"] == ["controlnet"]


@pytest.mark.rtx
def test_pytorch_is_not_given_a_path_that_is_not_utf_8(folder, tmp_path, monkeypatch):
    classes = {"text_encoder": "CLIPTextModel", "unet": "UNet2DConditionModel"}
    index = {name: ["", kind] for name, kind in (classes | {"vae": "AutoencoderKL"}).items()}
    configs = {f"{name}/config.json": {} for name in index}
    write(folder, {"model_index.json": index, "unet/weights.safetensors": "", **configs})
    monkeypatch.setattr("trt_fuse.models.diffusion.source.require_diffusers", lambda *given: None)
    odd = tmp_path / "caf\udce9"
    with pytest.raises(InputError, match="that path is not UTF-8"):
        trt_fuse.build_pipeline(folder, odd, backend="rtx")
    assert not odd.exists()
    with pytest.raises(InputError, match="that path is not UTF-8"):
        trt_fuse.build_pipeline(folder.rename(odd), tmp_path / "out", backend="rtx")


def test_a_hub_name_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"pip install .*'diffusers"):
        find_source("someone/model", None, None)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "has no pipeline.json"),
        ("{", "not a JSON object"),
        ({"format_version": 2}, "format version 2.*Upgrade"),
        ({"format_version": 1, "family": "sana"}, "unknown family, 'sana'"),
        ({"format_version": 1, "parts": {"../x": {}}}, "not a readable manifest"),
        ({"format_version": 1, "parts": {"unet": 1, "vae_decoder": 1}}, "not a readable manifest"),
    ],
)
def test_a_bad_manifest_is_refused(tmp_path, manifest, message):
    write(tmp_path, {} if manifest is None else {"pipeline.json": manifest})
    with pytest.raises(InputError, match=message):
        trt_fuse.use_engines(None, tmp_path)
