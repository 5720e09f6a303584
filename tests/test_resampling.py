"""lhs_dilation with a stride: only what is kept is computed, and no inserted zero is multiplied."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    DTYPES,
    assert_same,
    assert_same_trees,
    custom_calls,
    integers,
    number_of,
    run_only,
)
from jax import lax

import jaxconv
from jaxconv._lowering.resampling import gathered
from jaxconv._tools.tracing import convolutions_in

pytestmark = pytest.mark.usefixtures("on_cpu")


@dataclasses.dataclass
class Case:
    x: tuple
    w: tuple
    up: tuple
    down: tuple
    padding: list
    dilation: tuple | None = None

    @property
    def groups(self):
        return self.x[-1] // self.w[-2]

    def call(self, conv=jaxconv.conv_general_dilated, **options):
        image = "DHW"[-len(self.up) :]
        numbers = (f"N{image}C", f"{image}IO", f"N{image}C")
        geometry = (self.down, self.padding, self.up, self.dilation, numbers, self.groups)
        return lambda x, w: conv(x, w, *geometry, **options)

    def tensors(self, dtype="float32"):
        x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in (self.x, self.w))
        return x, w, jax.eval_shape(self.call(lax.conv_general_dilated), x, w)

    def integers(self, dtype="float32"):
        return [integers(t.shape, dtype, seed) for seed, t in enumerate(self.tensors())]

    def meetings(self, outputs):
        """Each input position, tap and output position that meet."""
        per_axis = []
        for axis, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            step = self.dilation[axis] if self.dilation else 1
            t, o = np.indices((self.w[axis], outputs[axis]))
            i, gap = divmod(o * down + t * step - self.padding[axis][0], up)
            meet = (gap == 0) & (i >= 0) & (i < self.x[1 + axis])
            per_axis.append(zip(i[meet], t[meet], o[meet], strict=True))
        return (zip(*each, strict=True) for each in itertools.product(*per_axis))

    def by_definition(self, *arrays):
        """y, dx and dw."""
        x, w, dy = (array.astype(np.float64) for array in arrays)
        x, w, dy = (array.reshape(*array.shape[:-1], self.groups, -1) for array in (x, w, dy))
        y, dx, dw = map(np.zeros_like, (dy, x, w))
        with np.errstate(invalid="ignore"):
            for i, t, o in self.meetings(dy.shape[1:]):
                y[:, *o] += np.einsum("ngc,cgk->ngk", x[:, *i], w[t])
                dx[:, *i] += np.einsum("ngk,cgk->ngc", dy[:, *o], w[t])
                dw[t] += np.einsum("ngc,ngk->cgk", x[:, *i], dy[:, *o])
        return [array.reshape(*array.shape[:-2], -1) for array in (y, dx, dw)]


def with_gradients(f):
    def all_three(x, w, dy):
        y, pull_back = jax.vjp(f, x, w)
        return y, *pull_back(dy)

    return all_three


def check(case, implementation, *arrays):
    f = with_gradients(case.call(implementation=implementation))
    got = run_only(implementation, f, *arrays)
    for name, one, other in zip(("y", "dx", "dw"), got, case.by_definition(*arrays), strict=True):
        assert one.dtype == arrays[0].dtype
        assert_same(one, other, (name, case))


CASES = {
    "one_phase": Case((2, 8, 16), (2, 16, 16), (2,), (4,), [(0, 0)]),
    "few": Case((2, 11, 4), (5, 2, 6), (3,), (2,), [(3, -1)]),
    "few_2d": Case((1, 5, 6, 2), (3, 2, 2, 3), (2, 1), (1, 2), [(1, 2), (0, 1)], (2, 3)),
    "few_3d": Case((1, 3, 4, 3, 2), (2, 3, 2, 1, 2), (2, 1, 4), (3, 1, 2), [(1, 1)] * 3),
    "sparse": Case((2, 20, 19, 2), (2, 1, 2, 3), (6, 7), (7, 6), [(1, 2), (0, 0)]),
    "many": Case((2, 50, 4), (75, 2, 6), (31,), (29,), [(40, 5)]),
    "many_2d": Case((2, 9, 8, 2), (7, 4, 1, 2), (7, 8), (8, 10), [(4, -2), (2, 5)], (1, 2)),
    "many_3d": Case((1, 5, 4, 5, 2), (4, 2, 3, 2, 1), (3, 4, 3), (4, 3, 4), [(2, 1)] * 3),
}
few_and_many = pytest.mark.parametrize("name", ["few", "many"])


def quick_ones(names, *quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(gathered, "_LEAST_TILE", 1)
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "name", quick_ones(CASES, "one_phase", "few_2d", "sparse", "many", "many_2d")
)
def test_results_are_exact_and_nan_stays_in_its_windows(implementation, name):
    case = CASES[name]
    x, w, dy = case.integers(DTYPES[number_of(name, implementation) % 3])
    x.reshape(-1, x.shape[-1])[[1, -1], [0, -1]] = np.nan, np.inf
    check(case, implementation, x, w, dy)


@few_and_many
def test_the_fallback_is_exact(name):
    check(CASES[name], "xla", *CASES[name].integers())


@pytest.mark.parametrize("up", quick_ones([3, 29], 3))
def test_each_nan_reaches_only_what_it_is_multiplied_with(small_tiles, up):
    # Each member of the vmap has its NaN in another element.
    case = Case((1, 40, 1), (up + 2, 1, 1), (up,), (up + 4,), [(0, 0)])
    clean = case.integers()
    f = jax.vmap(with_gradients(case.call(implementation="cpu")))
    for poisoned in range(3):
        count = clean[poisoned].size
        arrays = [np.repeat(array[None], count, 0) for array in clean]
        arrays[poisoned].reshape(count, count)[np.diag_indices(count)] = np.nan
        got = run_only("cpu", f, *arrays)
        wanted = list(zip(*map(case.by_definition, *arrays), strict=True))
        # A weight that is not finite may lie over the padding of dy, as in any backward-data.
        for result in (0, 2) if poisoned == 1 else (0, 1, 2):
            assert_same(got[result], wanted[result], (poisoned, result))


def second_derivatives(f):
    def size_of_gradients(x, w):
        dx, dw = jax.grad(lambda x, w: f(x, w).sum(), (0, 1))(x, w)
        return (dx**2).sum() + (dw**2).sum()

    return jax.grad(size_of_gradients, (0, 1))


def pair(array):
    return jnp.stack([array, array[::-1]], 1)


TRANSFORMATIONS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x[::-1], w[::-1])),
    "grad_of_grad": second_derivatives,
    "vmap_x": lambda f: lambda x, w: jax.vmap(f, (1, None))(pair(x), w),
    "vmap_w": lambda f: lambda x, w: jax.vmap(f, (None, 1))(x, pair(w)),
}


@few_and_many
@pytest.mark.parametrize("transformation", quick_ones(TRANSFORMATIONS, "jvp", "vmap_w"))
def test_a_transformation_matches_lax(name, transformation):
    case, transform = CASES[name], TRANSFORMATIONS[transformation]
    x, w, _ = case.integers()
    want = jax.jit(transform(case.call(lax.conv_general_dilated)))(x, w)
    assert_same_trees(run_only("cpu", transform(case.call()), x, w), want)


@pytest.mark.slow
@few_and_many
def test_it_runs_eagerly_under_patch_and_strict_settings(name):
    case = CASES[name]
    arrays = case.integers()
    with (
        jax.disable_jit(),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(),
        jaxconv.patch("cpu"),
    ):
        got = with_gradients(case.call(lax.conv_general_dilated))(*arrays)
    jax.tree.map(assert_same, list(got), case.by_definition(*arrays))


@pytest.mark.slow
@few_and_many
@pytest.mark.parametrize(
    ("dtype", "result_dtype"), [("int8", "int32"), ("bool", None), ("float8_e5m2", "float32")]
)
def test_other_types_match_lax(name, dtype, result_dtype):
    case = CASES[name]
    x, w, _ = ((array + 1).astype(dtype) for array in case.integers())
    want = case.call(lax.conv_general_dilated, preferred_element_type=result_dtype)(x, w)
    runner = "cpu" if dtype == "int8" else "xla"
    assert_same_trees(run_only(runner, case.call(preferred_element_type=result_dtype), x, w), want)


@few_and_many
def test_explain_and_the_checkpoint_policy_see_the_calls(name):
    case = CASES[name]
    x, w, _ = case.tensors()

    def step(f):
        return jax.grad(lambda x, w: f(x, w).sum(), (0, 1))

    def squared(x, w):
        return case.call()(x, w) ** 2

    rows = jaxconv.explain(step(squared), x, w)
    assert [row.implementation for row in rows] == custom_calls(jax.jit(step(squared)).lower(x, w))
    saved = jax.checkpoint(squared, policy=jaxconv.convs_saveable)
    assert len(jaxconv.explain(step(saved), x, w)) == len(rows)


@pytest.mark.slow
@few_and_many
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(name, axis_type):
    case = CASES[name]
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    arrays = case.integers()
    shardings = [jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P(), jax.P("data"))]
    sharded = jax.device_put(arrays, shardings)
    with jax.set_mesh(mesh):
        program = jax.jit(with_gradients(case.call(implementation="cpu"))).lower(*sharded).compile()
        got = program(*sharded)
        f = jax.shard_map(case.call(), in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
        manual = jax.jit(with_gradients(f))(*sharded)
        rows = jaxconv.explain(case.call(), *sharded[:2])
    assert "all-gather" not in program.as_text()
    assert all(row.shapes.startswith("float32[1,") for row in rows)
    jax.tree.map(assert_same, [*got, *manual], 2 * case.by_definition(*arrays))


@pytest.mark.slow
@few_and_many
@pytest.mark.parametrize("shape", ["n, 50, 4", "n, h, 4"])
def test_it_exports_with_symbolic_sizes(name, shape):
    case = dataclasses.replace(CASES[name], padding=[(30, 30)])
    f = case.call(implementation="cpu")
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32")
    program = jax.export.export(
        jax.jit(lambda x, w: with_gradients(f)(x, w, f(x, w))),
        disabled_checks=jaxconv.DISABLED_SAFETY_CHECKS,
    )(symbolic, case.tensors()[1])
    for size in (3, 700) if "h" in shape else (50,):
        case.x = (2, size, 4)
        x, w, dy = case.integers()
        want = case.by_definition(x, w, case.by_definition(x, w, dy)[0])
        jax.tree.map(assert_same, list(program.call(x, w)), want)


AUDIO = Case((1, 240 * 44100, 1), (3201, 1, 1), (160,), (147,), [(3200, 3200)])
LARGE = {
    "audio": AUDIO,
    "clips": dataclasses.replace(AUDIO, x=(4096, 100, 1), padding=[(1600, 1600)]),
    "few": Case((8, 100_000, 8), (24, 8, 8), (2,), (3,), [(12, 12)]),
    "images": Case((4, 256, 256, 3), (12, 12, 1, 3), (4, 4), (3, 3), [(6, 6)] * 2),
    "mostly_y": Case((2, 100, 101, 8), (8, 8, 8, 32), (4, 4), (1, 3), [(4, 4)] * 2),
    "mostly_w": Case((1, 9, 9, 256), (9, 9, 256, 256), (5, 5), (2, 2), [(4, 4)] * 2),
    "few_mostly_w": Case((1, 9, 9, 256), (6, 6, 256, 256), (2, 2), (3, 3), [(4, 4)] * 2),
    "thumbnails": Case((2048, 3, 3, 8), (4, 4, 8, 64), (4, 4), (3, 3), [(4, 4)] * 2),
    "mono": Case((1, 100_000, 1), (9, 1, 1), (7,), (2,), [(4, 4)]),
    "short": dataclasses.replace(AUDIO, x=(1, 44100, 1)),
    "zoom": Case((1, 1000, 1000, 1), (641, 641, 1, 1), (160, 160), (147, 147), [(320, 320)] * 2),
}


@pytest.mark.parametrize("name", quick_ones(LARGE, "audio"))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_temporaries_are_at_most_twice_the_tensors(name, dtype):
    tensors = LARGE[name].tensors(dtype)
    all_three = with_gradients(LARGE[name].call(implementation="cpu"))
    for result in range(3):
        one = functools.partial(lambda result, *arrays: all_three(*arrays)[result], result)
        temporaries = jax.jit(one).lower(*tensors).compile().memory_analysis().temp_size_in_bytes
        assert temporaries <= 2 * sum(t.size * t.dtype.itemsize for t in tensors), result


@pytest.mark.parametrize("case", [AUDIO, *(CASES[name] for name in CASES if "many" in name)])
def test_many_phases_are_one_call_for_each_operation(case):
    lowered = jax.jit(with_gradients(case.call())).lower(*case.tensors())
    assert custom_calls(lowered) == ["cpu"] * 3


def test_a_few_phases_multiply_only_what_is_kept():
    case = LARGE["images"]
    x, w, y = case.tensors()
    parts = convolutions_in(case.call(), x, w)
    assert sum(math.prod(part.y_shape) for part in parts) == y.size
    assert sum(math.prod(part.w_shape) for part in parts) == w.size


def test_a_symbolic_kernel_size_is_left_to_lax():
    case = dataclasses.replace(CASES["few"], padding=[(3, 1)])
    x, w, dy = case.integers()
    kernel = jax.export.symbolic_shape("k, 2, 6", constraints=["k <= 9"])
    program = jax.export.export(jax.jit(case.call()))(x, jax.ShapeDtypeStruct(kernel, w.dtype))
    assert_same(program.call(x, w), case.by_definition(x, w, dy)[0])


def test_positions_past_32_bits_are_refused_with_the_way_out():
    case = Case((1, 4, 1), (3, 1, 1), (29,), (2**31 - 1,), [(0, 40 * 2**31)])
    with pytest.raises(ValueError, match=r"lhs_dilation is \(29,\).*jax_enable_x64"):
        jax.jit(case.call()).lower(*case.tensors()[:2])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(45))
def test_drawn_geometry_is_exact(small_tiles, seed):
    rng = np.random.default_rng(seed)
    rank, groups = 1 + seed % 3, rng.integers(1, 3)
    most = [40, 10, 5][rank - 1]

    def draw(low, high):
        return tuple(rng.integers(low, high + 1, rank).tolist())

    up, down, image, kernel = draw(2, most), draw(1, most), draw(2, most), draw(1, most)
    dilation = draw(1, 4)
    padding = [
        (low, max(high, (taps - 1) * step - low - (size - 1) * factor))
        for low, high, taps, step, size, factor in zip(
            draw(-3, most), draw(-3, most), kernel, dilation, image, up, strict=True
        )
    ]
    down = (max(2, down[0]), *down[1:])
    case = Case((2, *image, 2 * groups), (*kernel, 2, 3 * groups), up, down, padding, dilation)
    x, w, dy = case.integers(DTYPES[seed // 3 % 3])
    x.flat[rng.integers(x.size)] = np.nan
    got = jax.jit(with_gradients(case.call(implementation="cpu")))(x, w, dy)
    jax.tree.map(assert_same, list(got), case.by_definition(x, w, dy))
