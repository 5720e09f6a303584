"""Encodes a photograph with Stable Diffusion's pretrained autoencoder, decodes it, and saves it.

The model is plain JAX, channels first, on PyTorch's weights as they are. `jaxconv.optimize` fuses
its GroupNorms, SiLUs, residuals and upsampling, and keeps it channels-last between the layers.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import jaxconv

MODEL = "stabilityai/sd-vae-ft-mse"
PHOTOGRAPH = Path(__file__).with_name("chelsea.jpg")

Weights = dict[str, jax.Array]


def conv(p: Weights, name: str, x: jax.Array, stride: int = 1) -> jax.Array:
    y = lax.conv(x, p[f"{name}.weight"], (stride, stride), "SAME")
    return y + p[f"{name}.bias"][:, None, None]


def group_norm(p: Weights, name: str, x: jax.Array) -> jax.Array:
    groups = x.reshape(len(x), 32, -1)
    groups = groups - groups.mean(-1, keepdims=True)
    x = (groups * lax.rsqrt(jnp.square(groups).mean(-1, keepdims=True) + 1e-6)).reshape(x.shape)
    return x * p[f"{name}.weight"][:, None, None] + p[f"{name}.bias"][:, None, None]


def residual_block(p: Weights, name: str, x: jax.Array) -> jax.Array:
    y = conv(p, f"{name}.conv1", jax.nn.silu(group_norm(p, f"{name}.norm1", x)))
    y = conv(p, f"{name}.conv2", jax.nn.silu(group_norm(p, f"{name}.norm2", y)))
    return y + (x if x.shape == y.shape else conv(p, f"{name}.conv_shortcut", x))


def attention(p: Weights, name: str, x: jax.Array) -> jax.Array:
    def linear(part: str, pixels: jax.Array) -> jax.Array:
        return pixels @ p[f"{name}.{part}.weight"].T + p[f"{name}.{part}.bias"]

    pixels = group_norm(p, f"{name}.group_norm", x).reshape(*x.shape[:2], -1).mT
    query, key, value = (linear(part, pixels) for part in ("query", "key", "value"))
    mixed = jax.nn.softmax(query @ key.mT / np.sqrt(x.shape[1])) @ value
    return x + linear("proj_attn", mixed).mT.reshape(x.shape)


def middle(p: Weights, name: str, x: jax.Array) -> jax.Array:
    x = attention(p, f"{name}.attentions.0", residual_block(p, f"{name}.resnets.0", x))
    return residual_block(p, f"{name}.resnets.1", x)


def encode(p: Weights, image: jax.Array) -> jax.Array:
    x = conv(p, "encoder.conv_in", image)
    for stage in range(4):
        for block in range(2):
            x = residual_block(p, f"encoder.down_blocks.{stage}.resnets.{block}", x)
        if stage < 3:
            x = conv(p, f"encoder.down_blocks.{stage}.downsamplers.0.conv", x, stride=2)
    x = jax.nn.silu(group_norm(p, "encoder.conv_norm_out", middle(p, "encoder.mid_block", x)))
    return conv(p, "quant_conv", conv(p, "encoder.conv_out", x))[:, :4]  # The mean.


def decode(p: Weights, latent: jax.Array) -> jax.Array:
    x = conv(p, "decoder.conv_in", conv(p, "post_quant_conv", latent))
    x = middle(p, "decoder.mid_block", x)
    for stage in range(4):
        for block in range(3):
            x = residual_block(p, f"decoder.up_blocks.{stage}.resnets.{block}", x)
        if stage < 3:
            x = jax.image.resize(x, (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3]), "nearest")
            x = conv(p, f"decoder.up_blocks.{stage}.upsamplers.0.conv", x)
    return conv(p, "decoder.conv_out", jax.nn.silu(group_norm(p, "decoder.conv_norm_out", x)))


def timed(f: Callable[..., Any], *args: Any) -> tuple[np.ndarray, float]:
    """The result, and the milliseconds of a second call."""
    compiled = jax.jit(f)
    compiled(*args).block_until_ready()
    start = time.perf_counter()
    return np.asarray(compiled(*args)), (time.perf_counter() - start) * 1e3


def read_arguments(
    parser: argparse.ArgumentParser, size: int
) -> tuple[argparse.Namespace, np.ndarray]:
    """The options, and the photograph as the model takes it."""
    parser.add_argument("image", nargs="?", type=Path, default=PHOTOGRAPH)
    parser.add_argument("--output", type=Path, default=Path("decoded.png"))
    parser.add_argument("--size", type=int, default=size, help="in pixels; a multiple of 8")
    options = parser.parse_args()
    if options.size < 8 or options.size % 8:
        parser.error(f"--size is {options.size}, but must be a positive multiple of 8")
    if options.output.suffix.lower() != ".png" or not options.output.parent.is_dir():
        parser.error(f"--output {options.output} must be a .png file in a folder that exists")
    try:
        photograph = ImageOps.exif_transpose(Image.open(options.image)).convert("RGB")
    except OSError as error:
        parser.error(f"cannot read the image: {error}")
    if options.output.exists() and options.output.samefile(options.image):
        parser.error(f"--output {options.output} would overwrite the image; name another file")
    pixels = np.asarray(ImageOps.fit(photograph, (options.size,) * 2), np.float32) / 127.5 - 1
    return options, pixels.transpose(2, 0, 1)[None]


def load_weights() -> dict[str, np.ndarray]:
    print(f"Loading {MODEL} (335 MB, downloaded once)", flush=True)
    return load_file(hf_hub_download(MODEL, "diffusion_pytorch_model.safetensors"))


def save(decoded: np.ndarray, image: np.ndarray, path: Path) -> None:
    picture = np.clip((decoded[0].transpose(1, 2, 0) + 1) * 127.5, 0, 255).round()
    Image.fromarray(picture.astype(np.uint8)).save(path)
    likeness = 10 * np.log10(4 / np.square(decoded - image).mean())
    print(f"Saved {path}, with a PSNR of {likeness:.1f} dB against the photograph")


def main() -> None:
    options, image = read_arguments(argparse.ArgumentParser(description=__doc__), size=256)
    weights = jax.device_put(load_weights())
    latent = jax.jit(jaxconv.optimize(encode))(weights, image)
    decoded, our_time = timed(jaxconv.optimize(decode), weights, latent)
    want, lax_time = timed(decode, weights, latent)

    save(decoded, image, options.output)
    print(f"Largest difference from lax: {np.abs(decoded - want).max():.1e}")
    print(f"Decoding: jaxconv {our_time:.0f} ms, lax {lax_time:.0f} ms")


if __name__ == "__main__":
    main()
