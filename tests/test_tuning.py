"""autotune, and the cache in which it keeps its winners."""

import json
import pathlib
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from harness import custom_calls, fusing, h100, layer, variant

import jaxconv
from jaxconv import Operation, TilingScheme, _native
from jaxconv._primitives.primitive import run
from jaxconv._selection import cache
from jaxconv._selection.cache import Tuned
from jaxconv._selection.measured import Measured, look_up, tables
from jaxconv._system import devices
from jaxconv._system.cards import CARDS
from jaxconv._tuning import benchmark, candidates
from jaxconv._tuning.timing import Timing

PLAIN = layer((2, 8, 8, 16), 3, 32, padding=1)
X, W = PLAIN.operands

needs_cuda_kernels = pytest.mark.skipif(not _native.has_cuda, reason="built without CUDA")
on_a_cpu_machine = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tunes the CPU")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


key = cache.key_of


def lookup(convolution, implementation="cpu"):
    kind = devices.kind_of(implementation)
    return cache.user_entries(implementation, kind).get(key(convolution))


def remember(convolution, tuned, kind="cpu"):
    return cache.store(cache.user_file(kind), kind, {key(convolution): tuned})


def files_in(folder):
    return list(folder.glob("[!.]*"))


def choice(convolution, device="cpu"):
    [row] = jaxconv.explain(lambda *a: run(convolution, *a), *convolution.operands, device=device)
    return row


def rig_the_clock(monkeypatch, theirs, ours, in_a_loop=None):
    seconds = (theirs, in_a_loop or theirs, ours)
    monkeypatch.setattr(
        benchmark,
        "time_interleaved",
        lambda groups, budget: [[Timing(s, "host") for s in seconds[: len(g)]] for g in groups],
    )


def test_the_first_format_still_loads(folder):
    shutil.copy(pathlib.Path(__file__).parent / "data/tuning-v1.json", folder / "cpu.json")
    fused = fusing(PLAIN, bias_dtype=PLAIN.lhs_dtype, residual=True, activation="silu")
    strided = layer((2, 8, 8, 16), 3, 32, stride=2, padding=((0, 1), (0, 1)))
    assert lookup(PLAIN) == Tuned(use_xla=False)
    assert choice(fused).implementation == "xla"
    assert choice(variant(strided, Operation.BACKWARD_WEIGHT, "bfloat16")).implementation == "xla"
    assert lookup(layer((2, 8, 8, 16), 1, 32)) is None  # Its scheme no longer exists.


def test_an_epilogue_borrows_the_bare_layers_entry():
    def measured():
        return look_up(fusing(PLAIN, activation="gelu"), "cuda", tables("cuda", "GPU", False))

    scheme = TilingScheme.compiled()[0].name
    remember(PLAIN, Tuned(False, scheme, 2), "GPU")
    assert measured() == Measured("GPU", "jaxconv", scheme, 2)
    remember(PLAIN, Tuned(True, scheme, 2), "GPU")
    assert measured() == Measured("GPU", "xla", scheme, 2)


def test_a_processors_own_entry_comes_before_one_for_any_cpu():
    remember(PLAIN, Tuned(use_xla=True))
    remember(PLAIN, Tuned(use_xla=False), "Another processor")
    assert choice(PLAIN).implementation == "xla"
    remember(PLAIN, Tuned(use_xla=False), devices.processor())
    assert choice(PLAIN).implementation == "cpu"


@needs_cuda_kernels
def test_lowering_takes_the_remembered_scheme():
    convolution = layer((4, 20, 20, 64), 3, 64, "bfloat16", padding=1)
    default = choice(convolution, "h100").tiling
    plans = _native.cuda.plans(convolution.problem(), h100())
    other = next(plan for plan in reversed(plans) if plan["scheme"] not in default)
    remember(convolution, Tuned(False, other["scheme"], other["split_k"]), CARDS["h100"].kind)
    assert other["scheme"] in choice(convolution, "h100").tiling


@needs_cuda_kernels
def test_the_users_entry_comes_before_the_default_table(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "DEFAULT_TABLES", tmp_path)
    kind = CARDS["h100"].kind
    cache.store(tmp_path / cache.file_name(kind), kind, {key(PLAIN): Tuned(use_xla=True)})
    assert choice(PLAIN, "h100").implementation == "xla"
    remember(PLAIN, Tuned(use_xla=False), kind)
    assert choice(PLAIN, "h100").implementation == "cuda"


@pytest.mark.parametrize("path", sorted(cache.DEFAULT_TABLES.glob("*.json")), ids=lambda p: p.name)
def test_default_tables_name_compiled_schemes(path):
    content = json.loads(path.read_text())
    assert path.name == cache.file_name(content["device"])
    named = {entry["scheme"] for entry in content["entries"].values()}
    assert named <= {"", *(scheme.name for scheme in TilingScheme.compiled())}


HEADER = '{"format": "jaxconv tuning", "version": 1, "device": "cpu"'


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00\xfe",
        b"[1, 2]",
        b"[" * 100_000,
        b'{"format": "something else"}',
        (HEADER + ', "entries": {"a": {"use_').encode(),
        (HEADER + "}").encode(),
        (HEADER + ', "entries": {"a": 3}}').encode(),
        (HEADER + ', "entries": {"a": {"use_xla": "no"}}}').encode(),
        (HEADER + ', "entries": {"a": {"use_xla": false, "split_k": -1}}}').encode(),
        (HEADER.replace("1", "2") + ', "entries": {}}').encode(),
        (HEADER.replace("cpu", "another") + ', "entries": {}}').encode(),
    ],
    ids=range(12),
)
def test_a_damaged_or_foreign_file_warns_and_stays(folder, content):
    path = folder / "cpu.json"
    path.write_bytes(content)
    with pytest.warns(UserWarning, match="cpu.json is ignored"):
        assert choice(PLAIN).implementation == "cpu"
    with pytest.warns(UserWarning, match="not saved"):
        assert not remember(PLAIN, Tuned(use_xla=True))
    assert files_in(folder) == [path]
    assert path.read_bytes() == content


def test_an_interrupted_write_leaves_the_old_file(folder, monkeypatch):
    remember(PLAIN, Tuned(use_xla=True))

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.warns(UserWarning, match="no space left"):
        remember(PLAIN, Tuned(use_xla=False))
    assert lookup(PLAIN).use_xla
    assert [path.name for path in files_in(folder)] == ["cpu.json"]


def test_writers_keep_each_others_entries():
    layers = [layer((batch, 8, 16), 3, 16) for batch in range(1, 33)]
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda c: remember(c, Tuned(use_xla=True)), layers))
    assert all(map(lookup, layers))


def test_a_call_tunes_nothing(folder):
    jaxconv.conv(jnp.ones(X.shape), jnp.ones(W.shape)).block_until_ready()
    assert not list(folder.iterdir())


def test_autotune_times_each_convolution_once_gradients_included_on_cpu_or_cuda(folder):
    def loss(x, w):
        counted = jaxconv.conv(x.astype(int), w.astype(int))  # No kernel takes integers.
        return (jaxconv.conv(x, w) * jaxconv.conv(x, w) * counted).sum()

    rows = jaxconv.autotune(jax.grad(loss, (0, 1)), X, W)
    operations = sorted(row.convolution.split()[0] for row in rows)
    assert operations == ["backward_data", "backward_weight", "forward"]
    kind = "cuda" if devices.on_gpu() else "cpu"
    for row in rows:
        assert min(row.jaxconv_microseconds, row.xla_microseconds) > 0
        assert row.winner in str(rows)
    for operation in Operation:
        [row] = (row for row in rows if row.convolution.startswith(operation.name.lower()))
        assert lookup(PLAIN.with_operation(operation), kind).use_xla == (row.winner == "xla")


@on_a_cpu_machine
def test_the_winner_is_used_at_once_and_by_later_processes(monkeypatch):
    f = jax.jit(jaxconv.conv)
    assert custom_calls(f.lower(X, W)) == ["cpu"]
    rig_the_clock(monkeypatch, 1.0, 2.0)
    assert jaxconv.autotune(f, X, W)[0].winner == "xla"
    assert custom_calls(f.lower(X, W)) == ["xla"]

    code = (
        "import jaxconv, numpy as np\n"
        f"x, w = (np.ones(shape, 'float32') for shape in {X.shape, W.shape})\n"
        "print(jaxconv.explain(jaxconv.conv, x, w)[0].reason)"
    )
    assert "measured" in subprocess.check_output([sys.executable, "-P", "-c", code], text=True)

    rig_the_clock(monkeypatch, 2.0, 1.0)
    assert jaxconv.autotune(f, X, W)[0].winner == "cpu"
    assert custom_calls(f.lower(X, W)) == ["cpu"]


@on_a_cpu_machine
def test_ours_must_beat_xla_in_a_loop_too(monkeypatch):
    rig_the_clock(monkeypatch, 30.0, 2.0, in_a_loop=1.0)
    [row] = jaxconv.autotune(jaxconv.conv, X, W)
    assert (row.winner, row.xla_microseconds) == ("xla", 1e6)


@on_a_cpu_machine
def test_xla_is_timed_inside_a_loop_that_it_cannot_remove():
    image_filter = layer((1, 32, 32, 1), 3, 1, padding=1)
    runners = candidates.benchmark_of(run, "", image_filter, [candidates.Candidate("cpu")]).runners
    lowered = jax.jit(runners[candidates.XLA_IN_A_LOOP].function).lower(*image_filter.operands)
    assert "[b, f, 0, 1]" in lowered.as_text()  # The layout in which XLA's loop is fast.
    program = lowered.compile().as_text()
    assert " while(" in program
    assert " convolution(" not in program[program.index("ENTRY") :]


@on_a_cpu_machine
@pytest.mark.parametrize("fault", [1e3, jnp.nan])
def test_a_wrong_candidate_never_wins(monkeypatch, fault):
    def faulty(*args, implementation, tiling):
        y = run(*args, implementation=implementation, tiling=tiling)
        return y if implementation == "xla" else y.at[1, 2, 3, 4].add(fault)

    monkeypatch.setattr("jaxconv._tools.autotune.run", faulty)
    rig_the_clock(monkeypatch, 2.0, 1.0)
    with pytest.warns(UserWarning, match="cpu: wrong result"):
        [row] = jaxconv.autotune(jaxconv.conv, X, W)
    assert (row.winner, row.jaxconv_microseconds) == ("xla", None)
    assert lookup(PLAIN).use_xla


@on_a_cpu_machine
def test_running_out_of_memory_is_no_defeat(monkeypatch):
    def short_of_memory(*args, implementation, tiling):
        if implementation != "xla":
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return run(*args, implementation=implementation, tiling=tiling)

    monkeypatch.setattr("jaxconv._tools.autotune.run", short_of_memory)
    with pytest.warns(UserWarning, match="out of memory"):
        assert jaxconv.autotune(jaxconv.conv, X, W)[0].winner == ""
    assert lookup(PLAIN) is None


def test_candidates_are_every_legal_scheme(simulator):
    convolution = layer((4, 20, 20, 64), 3, 64, "bfloat16", padding=1)
    convolution = convolution.with_operation(Operation.BACKWARD_WEIGHT)
    legal = _native.cuda.plans(convolution.problem(), simulator.device())
    offered = candidates.candidates(convolution, "simulator")
    assert {c.tiling.name for c in offered} == {plan["scheme"] for plan in legal}
    assert offered[0].plan == legal[0]
    assert len({c.tiling.split_k for c in offered}) > 1


def test_a_call_with_other_steps_is_tuned_by_its_bare_multiplication(tmp_path, monkeypatch, on_cpu):
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path))
    convolution = layer((1, 6, 8), 3, 8, padding=1)

    def f(x, w):
        return jaxconv.conv(x, w, pad_mode="wrap", statistics="batch", activation="tanh")

    assert len(jaxconv.autotune(f, *convolution.operands)) == 1
    [saved] = tmp_path.glob("*.json")
    assert list(json.loads(saved.read_text())["entries"]) == [cache.key_of(convolution)]
