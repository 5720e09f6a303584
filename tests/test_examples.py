"""The examples, run as a user runs them, and a layer of the pretrained ResNet in the simulator."""

import json
import os
import pathlib
import re
import runpy
import subprocess
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import compute, fusing, layer
from PIL import Image

from jaxconv._tuning.reference import error_bound, reference

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def require(model, file="model.safetensors"):
    try:
        huggingface_hub.hf_hub_download(model, file, etag_timeout=20)
    except Exception as error:  # Which kinds depends on the client's HTTP library.
        pytest.skip(f"cannot fetch {model} from the Hugging Face hub: {error}")


def output_of(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    environment = os.environ | {"PYTHONSAFEPATH": ""}  # Some import their neighbours.
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_close_to_lax(output):
    difference = float(re.search(r"Largest difference from lax.*: (\S+)", output)[1])
    assert difference < (1e-3 if jax.default_backend() == "cpu" else 0.1)  # A GPU uses tf32.


def ours():
    return "cpu" if jax.default_backend() == "cpu" else "cuda"


@pytest.mark.slow
@pytest.mark.parametrize("autotune", ["0", None])
def test_classify_sees_a_cat(autotune, tmp_path, monkeypatch):
    require("microsoft/resnet-50")
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path))
    if autotune:
        monkeypatch.setenv("JAXCONV_AUTOTUNE", autotune)
    output = output_of("classify.py")
    assert re.search(r"cat|tabby", output.splitlines()[1])
    counts = [re.findall(rf"(\d+) on {who}", output) for who in (ours(), "xla XLA was measured")]
    on_ours, lost = (sum(map(int, found)) for found in counts)
    assert on_ours + lost == 53
    saved = [len(json.loads(path.read_text())["entries"]) for path in tmp_path.glob("*.json")]
    assert (saved, lost) == ([], 0) if autotune else saved == [23] and on_ours > 0
    assert_close_to_lax(output)


@pytest.mark.slow
def test_the_quantised_resnet_agrees_with_float32(monkeypatch):
    require("microsoft/resnet-50")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    rows = re.findall(r"int8, \w+ .* (\d+) of 16 +(\S+) +cpu\n", output_of("quantise.py"))
    assert len(rows) == 2
    # Several breeds of cat nearly tie, so the class alone says little.
    assert all(int(same) >= 8 and float(correlation) > 0.9 for same, correlation in rows)


@pytest.mark.slow
def test_decode_saves_a_likeness_of_the_photograph(tmp_path):
    require("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    output = output_of("decode.py", "--size", "96", "--output", tmp_path / "cat.png")
    assert float(re.search(r"PSNR of (\S+) dB", output)[1]) > 22
    assert Image.open(tmp_path / "cat.png").size == (96, 96)
    assert_close_to_lax(output)


@pytest.mark.slow
def test_decoding_across_devices_gives_the_same_picture_in_less_memory(tmp_path, monkeypatch):
    require("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    output_of("decode.py", "--size", "384", "--output", tmp_path / "one.png")
    output = output_of(
        "decode_across_devices.py", "--size", "384", "--output", tmp_path / "four.png"
    )
    one, four = (np.asarray(Image.open(tmp_path / f"{n}.png"), int) for n in ("one", "four"))
    assert np.abs(one - four).max() <= 1
    assert re.search(r"Convolutions: \{'cpu': \d+\}", output)
    each, alone = map(int, re.search(r"Temporaries: (\d+) MB each, or (\d+)", output).groups())
    assert each < alone


@pytest.mark.slow
def test_train_reaches_the_accuracy_of_lax():
    accuracy = re.search(r"accuracy: jaxconv (\S+)%", output_of("train.py"))
    assert float(accuracy[1]) > 96


@pytest.mark.slow
def test_the_unedited_model_runs_on_our_kernels():
    output = output_of("unedited_model.py")
    assert output.count(f" {ours()} ") == 11  # Four layers; the images need no gradient.
    assert_close_to_lax(output)


@pytest.mark.slow
def test_whisper_reads_a_stereo_recording(tmp_path):
    from scipy.io import wavfile

    require("openai/whisper-tiny")
    noise = np.random.default_rng(0).integers(-9000, 9000, (44100, 2), np.int16)
    wavfile.write(tmp_path / "noise.wav", 44100, noise)
    output = output_of("whisper_front_end.py", tmp_path / "noise.wav")
    assert output.count(f" {ours()} ") == 2
    assert "float32[1,1500,384]" in output
    assert_close_to_lax(output)


def test_a_pretrained_layer_on_its_real_activations_in_the_simulator(simulator):
    require("microsoft/resnet-50")
    example = runpy.run_path(str(EXAMPLES / "classify.py"))
    variables, image = example["load_variables"](), example["load_image"](example["PHOTOGRAPH"])
    before, tested = (f"encoder.stages.0.layers.0.layer.{index}" for index in (0, 1))

    @jax.jit
    def activations(variables, image):
        found = example["ResNet50"]().apply(variables, image, capture_intermediates=True)[1]
        norms = (found["intermediates"][f"{name}.normalization"] for name in (before, tested))
        return [jax.nn.relu(norm["__call__"][0]) for norm in norms]

    x, in_model = activations(variables, image)
    gains, running = (
        variables[kind][f"{tested}.normalization"] for kind in ("params", "batch_stats")
    )
    scale = gains["scale"] / np.sqrt(running["var"] + 1e-5)
    kernel = variables["params"][f"{tested}.convolution"]["kernel"]
    operands = [np.asarray(array, jnp.bfloat16) for array in (x, kernel)]
    operands += [gains["bias"] - running["mean"] * scale, scale]
    convolution = layer(x.shape, 3, 64, "bfloat16", padding=1)
    convolution = fusing(
        convolution, scale="batch", bias_dtype=np.dtype("float32"), activation="relu"
    )

    got = compute(convolution, operands, "simulator").astype(np.float64)
    error = np.abs(got - reference(convolution, *operands))
    assert (error <= error_bound(convolution, *operands)).all()
    assert np.linalg.norm(got - in_model) < 2.0**-6 * np.linalg.norm(in_model)
