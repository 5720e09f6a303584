"""Inputs of the kinds that broke other libraries, and layers of real models, with gradients."""

import importlib.resources
import json
import pathlib

import jax
import numpy as np
import pytest
from harness import (
    DTYPES,
    assert_same,
    check_drop_in,
    general_reference,
    integers,
    needs_cuda_build,
    number_of,
    run_only,
)

import jaxconv

CASES = json.loads((pathlib.Path(__file__).parent / "data" / "cases.json").read_text())
LAYERS = json.loads((importlib.resources.files("jaxconv") / "_tools/bench/layers.json").read_text())


def parametrize(name, rows):
    return pytest.mark.parametrize(name, rows, ids=[row["name"] for row in rows])


def arguments_of(case):
    described = ("name", "source", "kind", "lhs_shape", "rhs_shape", "dtype")
    return {key: value for key, value in case.items() if key not in described}


@parametrize("case", [case for case in CASES if case["dtype"] in DTYPES])
def test_floating_cases_are_exact(implementation, case):
    shapes = case["lhs_shape"], case["rhs_shape"]
    check_drop_in(*shapes, case["dtype"], implementation, **arguments_of(case))


@parametrize("case", [case for case in CASES if case["kind"].startswith("wrong")])
def test_the_fallback_is_right_where_lax_is_wrong(on_cpu, case):
    check_drop_in(case["lhs_shape"], case["rhs_shape"], "float32", "xla", **arguments_of(case))


@parametrize("case", [case for case in CASES if case["dtype"] not in DTYPES])
def test_integer_cases_go_to_xla(on_cpu, case):
    lhs, rhs = (integers(case[shape], case["dtype"]) for shape in ("lhs_shape", "rhs_shape"))
    arguments = arguments_of(case)
    got = run_only("xla", lambda *both: jaxconv.conv_general_dilated(*both, **arguments), lhs, rhs)
    assert_same(got, general_reference(lhs, rhs, **arguments))


def shrunk(layer, most_channels):
    """The same kernel, strides and kind of channels, on two small images."""
    *kernel, inputs, outputs = layer["w"]
    groups = min(layer["groups"], max(2, most_channels // inputs))
    outputs = min(outputs // layer["groups"], most_channels) * groups
    inputs = min(inputs, most_channels)
    least = {1: [21], 2: [3, 5], 3: [2, 3, 4]}[len(kernel)]
    image = []
    for axis, taps in enumerate(kernel):
        window = (taps - 1) * layer["rhs_dilation"][axis] + 1
        size = (least[axis] - 1) * layer["stride"][axis] + window - sum(layer["padding"][axis])
        image.append(max(size, least[axis]))
    image[-1] += layer["rhs_dilation"][-1] - 1  # So that more than the middle tap sees data.
    return (2, *image, inputs * groups), (*kernel, inputs, outputs)


@parametrize("layer", LAYERS)
def test_shrunk_layers_are_exact(implementation, layer):
    x_shape, w_shape = shrunk(layer, 48 if implementation == "simulator" else 512)
    spatial = "DHW"[5 - len(x_shape) :]
    check_drop_in(
        x_shape,
        w_shape,
        DTYPES[number_of(layer["name"]) % 3],
        implementation,
        window_strides=layer["stride"],
        padding=layer["padding"],
        lhs_dilation=layer["lhs_dilation"],
        rhs_dilation=layer["rhs_dilation"],
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=x_shape[-1] // w_shape[-2],
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("h100", marks=needs_cuda_build)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_full_size_layers_have_a_kernel_for_all_three_operations(device, dtype):
    implementation = "cuda" if device == "h100" else "cpu"
    for layer in LAYERS:
        spatial = "DHW"[5 - len(layer["x"]) :]

        def total(x, w, layer=layer, spatial=spatial):
            geometry = (layer[key] for key in ("stride", "padding", "lhs_dilation", "rhs_dilation"))
            numbers = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
            return jaxconv.conv_general_dilated(
                x, w, *geometry, numbers, layer["groups"], implementation=implementation
            ).sum()

        x, w = (jax.ShapeDtypeStruct(layer[tensor], np.dtype(dtype)) for tensor in "xw")
        rows = jaxconv.explain(jax.grad(total, (0, 1)), x, w, device=device)
        assert [row.implementation for row in rows] == [implementation] * 3, rows
        assert max(row.workspace_bytes for row in rows) < 128 << 20
