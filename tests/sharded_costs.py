"""Prints the tables of docs/sharding.md, and fails if a target is missed. Nothing is run."""

import math

import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sharded import compiled, mesh_of
from sharded_models import SHARDINGS, gradient_of, layers, written

IMAGE, VIDEO, BATCH = (1, 1024, 1024, 64), (1, 16, 256, 256, 32), (8, 64, 64, 128)
CASES = [
    (IMAGE, "height", SHARDINGS["height"]),
    (IMAGE, "height and width", SHARDINGS["tiles"]),
    (VIDEO, "height", (P(None, None, ("data", "model")), P(), P())),
    (IMAGE, "width and output channels", SHARDINGS["width_and_outputs"]),
    (BATCH, "data and tensor parallel", SHARDINGS["tensor_parallel"]),
    (BATCH, "batch and weights (FSDP)", SHARDINGS["fsdp"]),
    ((8, 16, 16, 512), "batch, on the axis of 2", SHARDINGS["batch"]),
]


def program(f, shape, specs, mesh):
    kernel = (*[3] * (len(shape) - 2), shape[-1], shape[-1])
    pairs = zip((shape, kernel, kernel, shape[-1:]), (*specs, P()), strict=True)
    args = [jax.ShapeDtypeStruct(s, "float32", sharding=NamedSharding(mesh, p)) for s, p in pairs]
    with jax.set_mesh(mesh):
        return compiled(f, *args)


def beside_lax(shape, specs, transform):
    """lax's cost and the highest of ours, on auto axes. Both types of axes are checked."""
    cells = []
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        laxs, *ours = (
            program(transform(written(layers, way)), shape, specs, mesh_of(axis_type, (2, 4)))
            for way in ("lax", "conv", "patch", "optimize")
        )
        temporaries, gathers = max(p.temporaries for p in ours), max(p.gathers for p in ours)
        cells += [f"{laxs.temporaries / 2**20:.0f} ({laxs.gathers})"]
        cells += [f"{temporaries / 2**20:.0f} ({gathers})"]
        assert all(p.calls and not p.left_to_xla for p in ours)
        # In KB, which leaves out the pointers of XLA's tuples.
        assert temporaries // 1024 <= 1.25 * (laxs.temporaries // 1024), (
            shape,
            specs,
            axis_type,
            cells,
        )
        assert gathers <= laxs.gathers, (shape, specs, axis_type, cells)
    return cells[:2]


def main():
    jax.config.update("jax_num_cpu_devices", 64)
    for shape, name, specs in CASES:
        cells = [cell for f in (lambda f: f, gradient_of) for cell in beside_lax(shape, specs, f)]
        print("", shape, name, *cells, "", sep=" | ", flush=True)

    totals = []
    for devices in (2, 4, 8, 16, 32, 64):
        f, mesh = gradient_of(written(layers, "conv")), mesh_of(shape=(devices, 1))
        one = program(f, (1, 4096, 1024, 64), SHARDINGS["height"], mesh)
        outputs = sum(math.prod(shape) for shape in one.calls if shape[1] == 1)
        print(
            "", devices, f"{outputs / 2**20:.0f}", f"{one.temporaries / 2**20:.0f}", "", sep=" | "
        )
        totals.append((devices * outputs, devices * one.temporaries))
    assert all(work == totals[0][0] and memory <= 1.1 * totals[0][1] for work, memory in totals)


if __name__ == "__main__":
    main()
