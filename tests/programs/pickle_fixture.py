"""Values that a user may have pickled, alone or as attributes of a Flax layer.

tests/data/values-v1.pickle is this program's output under the first release.
"""

import pickle
import sys

import jaxconv


def values():
    names = [name for name in jaxconv.__all__ if name.islower()]
    sizes = {"tile": (16, 8, 16), "partition": (32, 32, 32), "stage": (128, 32, 32)}
    return {
        "params": jaxconv.ConvolutionParams((3, 5), 2, operation=jaxconv.Operation.BACKWARD_DATA),
        "tiling": jaxconv.TilingScheme(kernel="portable", **sizes, split_k=2),
        **{name: getattr(jaxconv, name) for name in names},
    }


if __name__ == "__main__":
    pickle.dump(values(), sys.stdout.buffer, protocol=0)
