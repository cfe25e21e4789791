"""A pipeline of one-node ONNX models, which needs no PyTorch."""

import json

import onnx

TEXT = "(int32[b, s] input_ids) => (float[b, s] last_hidden_state) {"
TEXT += "last_hidden_state = Cast<to = 1>(input_ids) }"
UNET_INPUTS = "float[b, c, h, w] sample, int64[1] timestep, float[b, s, 8] encoder_hidden_states"
VAE = "(float[b, 4, h, w] latent_sample) => (float[b, 4, h, w] sample) {"
VAE += "sample = Tanh(latent_sample) }"


def unet(inputs=UNET_INPUTS, op="Relu"):
    return f"({inputs}) => (float[b, c, h, w] out_sample) {{ out_sample = {op}(sample) }}"


def parsed(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> g {graph}')


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".onnx":
            onnx.save(parsed(content), path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_pipeline(folder):
    models = {"text_encoder": TEXT, "unet": unet(), "vae_decoder": VAE}
    write(folder, {f"{part}/model.onnx": graph for part, graph in models.items()})
    return folder
