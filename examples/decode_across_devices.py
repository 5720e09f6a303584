"""Decodes a large image with Stable Diffusion's autoencoder, a band of rows on each device.

The model is that of decode.py, unedited. Only its input is sharded: each convolution fetches a row
from the devices above and below, and each GroupNorm adds up the bands' statistics. So the bands
have no seams, unlike tiles that are decoded apart. Without a GPU, the CPU poses as several.
"""

import argparse
import collections
import time
from typing import Any

import decode
import jax
import numpy as np

import jaxconv


def megabytes(compiled: Any) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, help="by default all GPUs, or 4 on a CPU")
    options, image = decode.read_arguments(parser, size=512)
    if options.devices is not None and options.devices < 1:
        parser.error(f"--devices is {options.devices}, but must be 1 or more")
    jax.config.update("jax_num_cpu_devices", options.devices or 4)
    count = options.devices or jax.device_count()
    if count > jax.device_count():
        parser.error(f"--devices is {count}, but there are only {jax.device_count()}")
    if options.size % (8 * count):
        parser.error(
            f"--size is {options.size}, but {count} devices need a multiple of {8 * count}"
        )

    mesh = jax.sharding.Mesh(jax.devices()[:count], "rows")
    bands = jax.NamedSharding(mesh, jax.P(None, None, "rows"))  # The model is channels first.
    weights = jax.device_put(decode.load_weights(), jax.NamedSharding(mesh, jax.P()))
    encoder = jax.jit(jaxconv.optimize(decode.encode), out_shardings=bands)
    latent = encoder(weights, jax.device_put(image, bands)).block_until_ready()

    decoder = jaxconv.optimize(decode.decode)
    sharded = jax.jit(decoder).lower(weights, latent).compile()
    start = time.perf_counter()
    decoded = np.asarray(sharded(weights, latent))
    print(f"Decoded on {count} devices in {time.perf_counter() - start:.1f} s")
    decode.save(decoded, image, options.output)

    rows = jaxconv.explain(decoder, weights, latent)
    print(f"Convolutions: {dict(collections.Counter(row.implementation for row in rows))}")
    print(f"The last, on each device: {rows[-1].shapes}, after {rows[-1].collectives or 'nothing'}")
    unsharded = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (weights, latent))
    alone = jax.jit(decoder).lower(*unsharded).compile()
    print(
        f"Temporaries: {megabytes(sharded):.0f} MB each, or {megabytes(alone):.0f} MB on one device"
    )


if __name__ == "__main__":
    main()
