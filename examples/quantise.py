"""Quantises a pretrained ResNet-50 to int8 with qwix, and runs it through `jaxconv.optimize`.

Dynamic quantisation takes each layer's range from the image at hand. Static quantisation takes it
from a calibration, so that the layers can hand int8 to each other. Here both the calibration and
the comparison with float32 use views of one photograph; a real model needs a few hundred images.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from classify import MODEL, PHOTOGRAPH, ResNet50, load_image, load_variables, run

import jaxconv

DYNAMIC: Any = {"op_names": ["conv_general_dilated"], "weight_qtype": "int8", "act_qtype": "int8"}
# With a zero point, the output of a ReLU uses all 256 values.
STATIC: Any = DYNAMIC | {"act_static_scale": True, "act_calibration_method": "minmax"}


def views_of(image: jax.Array, seed: int, count: int) -> jax.Array:
    """Random crops, half of them mirrored, each as a batch of one."""
    random, side, views = np.random.default_rng(seed), image.shape[1], []
    for index in range(count):
        size = random.integers(side * 2 // 3, side)
        top, left = random.integers(0, side - size, 2)
        crop = image[:, top : top + size, left : left + size]
        views.append(jax.image.resize(crop[:, :, :: (-1) ** index], image.shape, "linear"))
    return jnp.stack(views)


@jax.jit
def ranges_in(variables: Any, images: jax.Array) -> Any:
    """Of each convolution's input. qwix notes them in the forward pass of a training step."""
    observer = qwix.quantize_model(ResNet50(), qwix.QtProvider([qwix.QtRule(**STATIC)]))
    empty = jax.eval_shape(observer.init, jax.random.key(0), images)["quant_stats"]
    start = variables | {"quant_stats": jax.tree.map(jnp.zeros_like, empty)}
    forward = functools.partial(observer.apply, start, mutable="quant_stats")
    with jaxconv.patch():
        return jax.vjp(forward, images, has_aux=True)[2]["quant_stats"]


def quantised(variables: Any, ranges: Any) -> tuple[Any, Any]:
    """The model and its variables. This is plain qwix, which knows nothing of jaxconv."""
    rule = qwix.QuantizationRule(**STATIC if ranges else DYNAMIC)
    model = qwix.quantize_model(ResNet50(), qwix.PtqProvider([rule]))
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 224, 224, 3)))["params"]
    return model, variables | {"params": qwix.quantize_params(variables["params"], shapes, ranges)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=PHOTOGRAPH)
    try:
        x = load_image(parser.parse_args().image)
    except OSError as error:
        parser.error(f"cannot read the image: {error}")
    print(f"Loading {MODEL} (100 MB, downloaded once)", flush=True)
    variables, views = load_variables(), views_of(x, seed=0, count=16)
    models = {
        "float32": (ResNet50(), variables),
        "int8, dynamic": quantised(variables, {}),
        "int8, static": quantised(variables, ranges_in(variables, views_of(x, 1, 8)[:, 0])),
    }

    print(f"{'':14}{'Time':>10}{'Speed':>7}  {'Same class':12}{'Correlation':13}Runs on")
    results: dict[str, tuple[np.ndarray, float]] = {}
    for name, (model, own) in models.items():
        optimized = jax.jit(jaxconv.optimize(model.apply))  # The one line.
        logits = np.concatenate([optimized(own, view) for view in views])
        results[name] = logits, run(optimized, own, x)[1]
        (want, base), time = results["float32"], results[name][1]
        same = f"{(logits.argmax(1) == want.argmax(1)).sum()} of {len(views)}"
        correlation = np.mean([np.corrcoef(*pair)[0, 1] for pair in zip(logits, want, strict=True)])
        where = ", ".join({row.implementation for row in jaxconv.explain(optimized, own, x)})
        print(f"{name:14}{time:7.1f} ms{base / time:6.2f}x  {same:12}{correlation:<13.4f}{where}")


if __name__ == "__main__":
    main()
