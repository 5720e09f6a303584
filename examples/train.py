"""Trains a small network on handwritten digits, once on jaxconv's layers and once on Flax's own."""

import sys
import time

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxconv

EPOCHS = 10
BATCH = 64


class Network(nnx.Module):
    def __init__(self, conv: type[nnx.Conv], rngs: nnx.Rngs) -> None:
        self.stem = conv(1, 32, (3, 3), rngs=rngs)
        self.depthwise = conv(32, 32, (3, 3), feature_group_count=32, rngs=rngs)
        self.down = conv(32, 64, (3, 3), strides=2, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 64, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in (self.stem, self.depthwise, self.down):
            x = nnx.relu(layer(x))
        return self.head(x.reshape(len(x), -1))


@nnx.jit
def train_step(model: Network, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    def loss_of(model: Network) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def train(name: str, conv: type[nnx.Conv]) -> float:
    """Returns the accuracy on digits that it has not seen."""
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32) / 16
    x, x_test, y, y_test = train_test_split(images, digits.target, random_state=0)
    steps = len(x) // BATCH
    model = Network(conv, nnx.Rngs(0))  # The same seed gives both the same initial weights.
    schedule = optax.cosine_decay_schedule(5e-3, EPOCHS * steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for epoch in range(1, EPOCHS + 1):
        start = time.perf_counter()
        batches = np.random.default_rng(epoch).choice(len(x), (steps, BATCH), replace=False)
        loss = np.mean([train_step(model, optimizer, x[batch], y[batch]) for batch in batches])
        seconds = time.perf_counter() - start
        print(f"{name:8} epoch {epoch:2}  loss {loss:.4f}  {seconds:.2f} s", flush=True)
    return float(np.mean(model(x_test).argmax(-1) == y_test))


if __name__ == "__main__":
    ours, theirs = train("jaxconv", jaxconv.nnx.Conv), train("lax", nnx.Conv)
    print(f"Test accuracy: jaxconv {ours:.1%}, lax {theirs:.1%}")
    if ours < theirs - 0.01:
        sys.exit("jaxconv should have reached the accuracy of lax.")
