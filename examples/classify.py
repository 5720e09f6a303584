"""Classifies a photograph with a pretrained ResNet-50: as it is, and through `jaxconv.optimize`.

The first run measures each convolution both ways, and later ones use the winners.
JAXCONV_AUTOTUNE=0 measures nothing.

The default photograph is Chelsea the cat, by Stefan van der Walt (CC0), from scikit-image's data.
"""

import argparse
import collections
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import jaxconv

MODEL = "microsoft/resnet-50"
PHOTOGRAPH = Path(__file__).with_name("chelsea.jpg")


class ResNet50(nn.Module):
    """Plain Flax, which knows nothing of jaxconv. Layers have the checkpoint's names."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def conv(name: str, x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            options: Any = {"padding": size // 2, "use_bias": False}
            x = nn.Conv(features, (size, size), stride, **options, name=f"{name}.convolution")(x)
            return nn.BatchNorm(use_running_average=True, name=f"{name}.normalization")(x)

        x = nn.relu(conv("embedder.embedder", x, 64, 7, stride=2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)]):
            for block in range(blocks):
                name = f"encoder.stages.{stage}.layers.{block}"
                stride = 2 if stage > 0 and block == 0 else 1
                y = nn.relu(conv(f"{name}.layer.0", x, width, 1))
                y = nn.relu(conv(f"{name}.layer.1", y, width, 3, stride))
                y = conv(f"{name}.layer.2", y, 4 * width, 1)
                if block == 0:
                    x = conv(f"{name}.shortcut", x, 4 * width, 1, stride)
                x = nn.relu(x + y)
        return nn.Dense(1000, name="classifier")(x.mean((1, 2)))


def load_variables() -> dict[str, Any]:
    saved = load_file(hf_hub_download(MODEL, "model.safetensors"))
    dense = {"kernel": saved["classifier.1.weight"].T, "bias": saved["classifier.1.bias"]}
    params, statistics = {"classifier": dense}, {}
    for key, weight in saved.items():
        layer = key.removesuffix(".weight")
        name = layer.removeprefix("resnet.")
        if layer.endswith(".convolution"):
            params[name] = {"kernel": weight.transpose(2, 3, 1, 0)}  # PyTorch's is (K, C, *kernel).
        elif layer.endswith(".normalization"):
            params[name] = {"scale": weight, "bias": saved[f"{layer}.bias"]}
            statistics[name] = {one: saved[f"{layer}.running_{one}"] for one in ("mean", "var")}
    return jax.device_put({"params": params, "batch_stats": statistics})


def load_image(path: Path) -> jax.Array:
    """The middle 224 x 224 of the image at 256 pixels, normalised as in training."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    pixels = np.asarray(ImageOps.fit(image, (256, 256)), np.float32)[16:-16, 16:-16] / 255
    normalised = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return jax.device_put(normalised[None].astype(np.float32))


def run(model: Callable[..., Any], variables: Any, x: jax.Array) -> tuple[np.ndarray, float]:
    """The logits, and the best time in milliseconds."""
    apply = jax.jit(model).lower(variables, x).compile()
    seconds: list[float] = []
    while len(seconds) < 15 and sum(seconds) < 10:  # The simulator takes a minute.
        start = time.perf_counter()
        logits = np.asarray(apply(variables, x))
        seconds.append(time.perf_counter() - start)
    return logits[0], min(seconds) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=PHOTOGRAPH)
    parser.add_argument("--implementation", choices=["cuda", "cpu", "simulator"])
    options = parser.parse_args()
    os.environ.setdefault("JAXCONV_AUTOTUNE", "1")
    try:
        x = load_image(options.image)
    except OSError as error:
        parser.error(f"cannot read the image: {error}")
    print(f"Loading {MODEL} (100 MB, downloaded once)", flush=True)
    variables = load_variables()
    labels = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())["id2label"]

    model = ResNet50().apply
    optimized = jaxconv.optimize(model, implementation=options.implementation)  # The one line.
    logits, our_time = run(optimized, variables, x)
    lax_logits, lax_time = run(model, variables, x)

    probabilities = np.asarray(jax.nn.softmax(logits))
    for index in np.argsort(-logits)[:5]:
        print(f"{probabilities[index]:7.1%}  {labels[str(index)]}")
    print(f"Largest difference from lax, in the logits: {np.abs(logits - lax_logits).max():.1e}")
    rows = jaxconv.explain(optimized, variables, x)
    ran = collections.Counter(f"{row.implementation} {row.kernel or row.reason}" for row in rows)
    print("Convolutions:", ", ".join(f"{count} on {name}" for name, count in ran.items()))
    print(f"jaxconv {our_time:.1f} ms, lax {lax_time:.1f} ms")


if __name__ == "__main__":
    main()
