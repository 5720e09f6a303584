"""Runs the two 1D convolutions that begin Whisper's encoder, on jaxconv's kernels and on lax."""

import argparse
import functools
import json
import timeit
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from scipy import signal
from scipy.io import wavfile

import jaxconv

MODEL = "openai/whisper-tiny"
RATE = 16_000
SECONDS = 30


def front_end(layers: Any, x: jax.Array, implementation: str | None = None) -> jax.Array:
    """From (batch, 3000 frames, 80 mel bands) to (batch, 1500, 384)."""
    for (w, bias), stride in zip(layers, (1, 2), strict=True):
        x = jaxconv.conv(x, w, stride=stride, padding=1, bias=bias, implementation=implementation)
        # Whisper was trained with the exact GELU; activation="gelu" fuses the tanh form.
        x = jax.nn.gelu(x, approximate=False)
    return x


def load_layers() -> Any:
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as saved:
        names = ("model.encoder.conv1", "model.encoder.conv2")
        # PyTorch's weights are (K, C, kernel), the reverse of ours.
        return [(saved.get_tensor(f"{n}.weight").T, saved.get_tensor(f"{n}.bias")) for n in names]


def load_audio(path: Path | None) -> np.ndarray:
    if path is None:
        return signal.chirp(np.arange(SECONDS * RATE) / RATE, 100, SECONDS, 7000)
    rate, samples = wavfile.read(path)
    mono = samples.reshape(len(samples), -1)[: SECONDS * rate].mean(1)
    mono -= mono.mean()
    audio = signal.resample_poly(mono / (np.abs(mono).max() or 1), RATE, rate)[: SECONDS * RATE]
    return np.pad(audio, (0, SECONDS * RATE - len(audio)))


def log_mel_spectrogram(audio: np.ndarray) -> np.ndarray:
    settings = json.loads(Path(hf_hub_download(MODEL, "preprocessor_config.json")).read_bytes())
    size, hop = settings["n_fft"], settings["hop_length"]
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(audio, size // 2, "reflect"), size)
    power = np.abs(np.fft.rfft(frames[:-1:hop] * signal.get_window("hann", size))) ** 2
    bands = np.log10(np.maximum(power @ np.transpose(settings["mel_filters"]), 1e-10))
    return ((np.maximum(bands, bands.max() - 8) + 4) / 4).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", nargs="?", type=Path, help="a recording (default: a rising tone)")
    try:
        audio = load_audio(parser.parse_args().wav)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the recording: {error}")
    print(f"Loading {MODEL} (150 MB, downloaded once)", flush=True)
    inputs = jax.device_put((load_layers(), log_mel_spectrogram(audio)[None]))
    print(jaxconv.explain(front_end, *inputs), end="\n\n")

    results = []
    for name, implementation in (("jaxconv", None), ("lax", "xla")):
        f = jax.jit(functools.partial(front_end, implementation=implementation))
        results.append(np.asarray(f(*inputs)))
        timer = timeit.Timer(functools.partial(lambda f: f(*inputs).block_until_ready(), f))
        print(f"{name} {min(timer.repeat(15, number=1)) * 1e3:.2f} ms")
    print(f"Largest difference from lax: {np.abs(results[0] - results[1]).max():.1e}")


if __name__ == "__main__":
    main()
