"""conv_general_dilated accepts what lax accepts, and refuses what lax refuses."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, assert_same_trees, check_drop_in, integers, run_only
from jax import lax

import jaxconv

pytestmark = pytest.mark.usefixtures("on_cpu")

LHS, RHS = integers((2, 4, 7, 6)), integers((6, 4, 3, 2), seed=1)
PLAIN = {"window_strides": (1, 1), "padding": "SAME"}

FORMS = {
    "default_layout": {},
    "lower_case": {"padding": "same_lower", "window_strides": [2, 3]},
    "arrays": {"padding": np.array([[0, 3], [2, -1]]), "window_strides": np.array([2, 1])},
    "wider_than_kernel": {"padding": [[5, 0], [0, 4]]},
    "both_dilations": {"padding": [(2, 1)] * 2, "lhs_dilation": (2, 3), "rhs_dilation": (2, 1)},
    "dilations_and_strides": {
        "padding": [(-1, 4), (3, 0)],
        "lhs_dilation": (3, 1),
        "window_strides": (2, 2),
    },
    "other_letters": {"dimension_numbers": ("NCab", "OIba", "bCaN"), "window_strides": (1, 2)},
    "numbers": {
        "dimension_numbers": lax.ConvDimensionNumbers((3, 1, 0, 2), (0, 1, 2, 3), (1, 0, 3, 2))
    },
    "batch_groups": {"batch_group_count": 2},
    "upsampled_batch_groups": {
        "batch_group_count": 2,
        "lhs_dilation": (2, 2),
        "padding": [(1, 1)] * 2,
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_each_form_is_exact_with_its_gradients(form, implementation):
    arguments = {**PLAIN, "dimension_numbers": None, **FORMS[form]}
    check_drop_in(LHS.shape, RHS.shape, "float32", implementation, **arguments)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_means_what_it_means_to_lax(form):
    arguments = {**PLAIN, **FORMS[form]}
    got = jaxconv.conv_general_dilated(lhs=LHS, rhs=RHS, **arguments)
    assert_same_trees(got, lax.conv_general_dilated(LHS, RHS, **arguments))


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [
        ("bool", None),
        ("int8", None),
        ("uint8", None),
        ("int16", "float32"),
        ("complex64", None),
        ("float8_e4m3fn", "float32"),
        ("float16", "bfloat16"),
        ("float64", None),
        ("float32", "float64"),
    ],
)
def test_other_types_go_to_xla_unless_an_implementation_is_named(dtype, preferred):
    lhs, rhs = (np.abs(a).astype(jnp.dtype(dtype)) for a in (LHS, RHS))
    lhs = lhs + 1j * lhs[::-1] if dtype == "complex64" else lhs
    arguments = {**PLAIN, "preferred_element_type": preferred}
    ours = functools.partial(jaxconv.conv_general_dilated, **arguments)
    with jax.enable_x64("float64" in (dtype, preferred)):
        want = lax.conv_general_dilated(lhs, rhs, **arguments)
        assert_same_trees(run_only("xla", ours, lhs, rhs), want)
        with pytest.raises(ValueError, match=f'implementation="cpu" cannot run.*{dtype}'):
            ours(lhs, rhs, implementation="cpu")


@pytest.mark.parametrize(("dtype", "implementation"), [("float8_e5m2", None), ("bfloat16", "xla")])
def test_in_xla_a_wide_cotangent_is_not_rounded(dtype, implementation):
    lhs, rhs = LHS.astype(jnp.dtype(dtype)), RHS.astype(jnp.dtype(dtype))

    def gradients(conv, **options):
        f = functools.partial(conv, **PLAIN, preferred_element_type=jnp.float32, **options)
        y, pull_back = jax.vjp(f, lhs, rhs)
        return pull_back(1 + y / 512)

    got = gradients(jaxconv.conv_general_dilated, implementation=implementation)
    assert_same_trees(got, gradients(lax.conv_general_dilated))


@pytest.mark.parametrize("form", ["numbers", "upsampled_batch_groups", "dilations_and_strides"])
@pytest.mark.parametrize("weak", [(True, True), (True, False), (False, True)], ids=str)
def test_weak_types_are_laxs(form, weak):
    operands = tuple(
        jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=is_weak)
        for a, is_weak in zip((LHS, RHS), weak, strict=True)
    )

    def weak_types(conv):
        f = functools.partial(conv, **{**PLAIN, **FORMS[form]})

        def results(*both):
            mapped = jax.vmap(f)(*(a[None] for a in both))
            return f(*both), jax.jvp(f, both, both), jax.vjp(f, *both)[1](f(*both)), mapped

        return [aval.weak_type for aval in jax.make_jaxpr(results)(*operands).out_avals]

    assert weak_types(jaxconv.conv_general_dilated) == weak_types(lax.conv_general_dilated)


def test_a_weakly_typed_filter_does_not_widen_a_carry():
    def f(carry):
        taps = jnp.full(2, 0.5)
        return lax.scan(lambda h, _: (h * jnp.convolve(taps, taps), None), carry, length=2)[0]

    carry = np.ones(3, "bfloat16")
    with jaxconv.patch("cpu"):
        got = run_only("cpu", f, carry, calls=1)
    assert_same_trees(got, np.array([1 / 16, 1 / 4, 1 / 16], "bfloat16"))


def test_conv_itself_is_never_weakly_typed():
    x = jnp.full((1, 2, 2), 0.5)
    assert not jaxconv.conv(x, x).weak_type


def test_padding_may_be_any_iterable():
    got = jaxconv.conv_general_dilated(LHS, RHS, range(1, 3), zip((1, 2), (0, 3), strict=True))
    assert_same(got, lax.conv_general_dilated(LHS, RHS, (1, 2), [(1, 0), (2, 3)]))


def test_complex_gradients_are_laxs():
    lhs, rhs = LHS + 1j * LHS[::-1], RHS - 1j * RHS[::-1]

    def gradients(conv):
        return jax.jit(jax.grad(lambda *both: (conv(*both, **PLAIN) ** 2).real.sum(), (0, 1)))(
            lhs, rhs
        )

    assert_same_trees(gradients(jaxconv.conv_general_dilated), gradients(lax.conv_general_dilated))


@pytest.mark.parametrize("rank", [0, 4])
def test_other_ranks_go_to_xla_unless_an_implementation_is_named(rank):
    lhs, rhs = integers((2, 3) + (3,) * rank), integers((4, 3) + (2,) * rank)
    arguments = {"window_strides": (1,) * rank, "padding": "VALID"}
    ours = functools.partial(jaxconv.conv_general_dilated, **arguments)
    assert_same(run_only("xla", ours, lhs, rhs), lax.conv_general_dilated(lhs, rhs, **arguments))
    with pytest.raises(ValueError, match=f"1 to 3 spatial axes, not {rank}"):
        ours(lhs, rhs, implementation="cpu")


@pytest.mark.parametrize("upsampling", [1, 3])
@pytest.mark.parametrize(
    ("lhs_shape", "rhs_shape"),
    [
        ((0, 2, 5), (3, 2, 2)),
        ((2, 0, 5), (3, 0, 2)),
        ((2, 2, 0), (3, 2, 2)),
        ((2, 2, 1), (3, 2, 9)),
    ],
)
def test_empty_arrays_have_laxs_shapes(lhs_shape, rhs_shape, upsampling):
    arguments = {"window_strides": (1,), "padding": [(2, 1)], "lhs_dilation": (upsampling,)}
    check_drop_in(lhs_shape, rhs_shape, "float32", "cpu", **arguments, dimension_numbers=None)
    shapes = [
        jax.eval_shape(
            functools.partial(conv, **arguments), integers(lhs_shape), integers(rhs_shape)
        )
        for conv in (jaxconv.conv_general_dilated, lax.conv_general_dilated)
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(
    "changes",
    [
        {"rhs": RHS.astype("bfloat16")},
        {"rhs": RHS[0]},
        {"rhs": RHS[:, :3]},
        {"preferred_element_type": jnp.bfloat16},
        {"lhs_dilation": (2, 2)},
        {"padding": (1, 1)},
        {"padding": [(-5, -5), (0, 0)]},
        {"feature_group_count": 3},
        {"feature_group_count": 0},
        {"batch_group_count": 4},
        {"window_strides": (1,)},
        {"dimension_numbers": ("NCHW", "OIHW", "NCHH")},
        {"precision": "best"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_what_lax_refuses_raises_the_same_kind_of_error(changes):
    arguments = {"lhs": LHS, "rhs": RHS, **PLAIN, **changes}
    with pytest.raises((TypeError, ValueError)) as theirs:
        lax.conv_general_dilated(**arguments)
    with pytest.raises(theirs.type):
        jaxconv.conv_general_dilated(**arguments)


@pytest.mark.parametrize("vmapped", [False, True], ids=["batched", "as_in_equinox"])
def test_a_chain_of_nchw_layers_transposes_only_at_its_ends(vmapped):
    x, w, bias = integers((2, 8, 9, 11)), integers((8, 8, 3, 3)), integers((8, 1, 1))

    def transposes(layers):
        def chain(x, w, bias):
            for _ in range(layers):
                y = jaxconv.conv_general_dilated(x[None] if vmapped else x, w, **PLAIN)
                x = jax.nn.relu((y[0] if vmapped else y) + bias)
            return x

        f = jax.vmap(chain, (0, None, None)) if vmapped else chain
        text = jax.jit(f).lower(x, w, bias).compile().as_text()
        assert text.count('custom_call_target="jaxconv_cpu_v1"') == layers
        return len(re.findall(r"f32\[[\d,]*9,11[\d,]*\]\S* (?:copy|transpose)\(", text))

    assert transposes(5) == transposes(1)
