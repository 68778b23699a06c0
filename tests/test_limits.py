"""Each limit of docs/debugging.md is refused with its cause, and users' names stay text."""

import os
import runpy
import textwrap

import pytest

import tilewright as tw
from tilewright import disk_cache
from tilewright.compiler import driver
from tilewright.frontend import frames
from tilewright.safety.bounds import verdict

HEADER = """\
import tilewright as tw
def tree(n, t): return t if n == 0 else tree(n - 1, t) + tree(n - 1, t)
@tw.{decorator}
def kernel(z: tw.Out, n: int):
"""


def launch(folder, body, decorator="kernel", name="limit.py"):
    (folder / name).write_text(HEADER.format(decorator=decorator) + textwrap.indent(body, "    "), encoding="utf-8")
    z = tw.zeros(4)
    runpy.run_path(str(folder / name))["kernel"](z.partition(4), 1)
    return z.tolist()


@pytest.mark.parametrize(
    ("most", "body", "words"),
    [(2**20, "z.store(tw.ones({}).max())", "1048576 elements"), (20, "z.store(tw.ones((1,) * {}).max())", "20 axes"),
     (1024, "for i in (1,) * {}: z.store(i)", "unroll more than 1024"),
     (31, "f = lambda i: f(i - 1) if i else 1\nz.store(f({}))", "more than 32 deep")],
)  # fmt: skip
def test_a_limit_can_be_reached_but_not_passed(cpu, tmp_path, most, body, words):
    assert launch(tmp_path, body.format(most)) == [1] * 4
    with pytest.raises(tw.CompileError, match=words):
        launch(tmp_path, body.format(most + 1 if most < 2**20 else 2 * most), name="beyond.py")


@pytest.mark.parametrize(
    "body",
    ["z.store(tree(31, z.load()))", "[[[0 for _ in range(999)] for _ in range(999)] for _ in range(999)]",
     "for i in range(999):\n for j in range(999):\n  z.store((1, 2)[(i + j) % 2])"],
)  # fmt: skip
def test_calls_and_loops_cannot_multiply_without_end(cpu, tmp_path, monkeypatch, body):
    monkeypatch.setattr(frames, "MAX_STEPS", 5000)
    with pytest.raises(tw.CompileError, match="more than 5,000 steps"):
        launch(tmp_path, body)


@pytest.mark.parametrize(
    "body", ["z.store(" + " + ".join(["n"] * 900) + ")", "if n == 0: pass\n" + "elif n == 7: pass\n" * 300], ids="+e"
)
def test_deep_nesting_is_a_compile_error(cpu, tmp_path, body):
    with pytest.raises(tw.CompileError, match="nested too deeply"):
        launch(tmp_path, body)


def test_a_mistake_in_a_deep_nest_is_named(cpu, tmp_path):
    with pytest.raises(tw.CompileError, match="`oops` is not defined"):
        launch(tmp_path, "".join(f"{' ' * i}for i{i} in range(2):\n" for i in range(18)) + " " * 18 + "z.store(oops)")


def test_arrays_that_fit_one_by_one_are_refused_together(nvrtc):
    @tw.thread_kernel(threads=4)
    def roomy(z: tw.Out):
        t, a, b = tw.this_block().rank, tw.shared(20_000), tw.shared(20_000)
        z[t] = a[t] + b[t]

    with pytest.raises(tw.CompileError, match="156 KiB of shared memory, and sm_86 has 99"):
        roomy.compile(tw.zeros(4).partition(4), target="sm_86")


def test_a_tensor_has_at_most_32_axes(device):
    @tw.kernel
    def corner(z: tw.Out, x: tw.In):
        z.store(x[(0,) * x.ndim])

    z = tw.zeros(1)
    corner(z.partition(1), x := tw.ones(1).reshape((1,) * 32))
    assert z.item() == 1 and (x + x).reshape(1).item() == 2
    with pytest.raises(ValueError, match="at most 32 axes"):
        x[None]


@pytest.mark.parametrize(("owner", "name"), [(verdict, "Ranges"), (driver, "lower"), (driver, "print_cuda")])
def test_a_fault_in_any_pass_is_a_compile_error(nvrtc, monkeypatch, owner, name):
    @tw.kernel
    def fill(z: tw.Out):
        z.store(1)

    monkeypatch.setattr(owner, name, None)
    with pytest.raises(tw.CompileError, match="(?s)in fill.*a fault in tilewright"):
        fill.compile(tw.zeros(4).partition(4))


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    (tmp_path / "notes").write_bytes(bytes(2_000_000))
    keys = [disk_cache.key_of(str(i)) for i in range(4)]
    for age, key in enumerate(keys[:3]):
        disk_cache.write(key, bytes(300_000))
        os.utime(tmp_path / key, (age, age))
    disk_cache.read(keys[0])
    disk_cache.write(keys[3], bytes(300_000))
    assert {path.name for path in tmp_path.iterdir()} == {"notes", keys[0], *keys[2:]}
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "much")
    with pytest.raises(ValueError, match="TILEWRIGHT_CACHE_MB"):
        disk_cache.write(keys[1], b"")


def test_a_long_kernel_with_hidden_sums_is_right(device, tmp_path):
    @tw.kernel
    def window(z: tw.Out, x: tw.In, n: int):
        z.store(sum(x.load((n, i), z.shape) for i in range(20)))

    x, z = tw.arange(64 * 64).reshape(64, 64), tw.zeros((16, 32), tw.int64)
    window(z.partition(z.shape), x, 1)
    assert (z.numpy() == sum(x.numpy()[1:17, i : i + 32] for i in range(20))).all()
    assert device == "cpu" or window.compile(z.partition(z.shape), x, 1).cuda.count("opaque_sum") > 1


NAMES = [
    "größe",
    "核",
    "int",
    "float",
    "template",
    "__global__",
    "threadIdx",
    "given",
    "shared",
    "v1",
    "self",
    "target",
]


@pytest.mark.parametrize("decorator", ["kernel", "thread_kernel(threads=1)"])
def test_names_and_strings_stay_text(device, tmp_path, capsys, decorator):
    text, path = '"); } #error */ %s {0} \\ é\n', tmp_path / 'odd "é" \\ ??\'.py'
    path.write_text(
        f"import tilewright as tw\n@tw.{decorator}\n"
        f"def namespace(struct: tw.Out, {', '.join(f'{name}: tw.In' for name in NAMES)}, λ: tw.int32):\n"
        f"    assert 核[0] > 0, {text!r}\n    print({text!r}, λ)\n"
        f"    struct[0] = {' + '.join(f'{name}[0]' for name in NAMES)} + λ\n",
        encoding="utf-8",
    )
    kernel, z = runpy.run_path(str(path))["namespace"], tw.zeros(1)
    kernel(z.partition(1), **dict.fromkeys(NAMES, tw.ones(1)), λ=5)
    assert z.item() == len(NAMES) + 5 and capsys.readouterr().out == f"{text} 5\n"
    with pytest.raises(AssertionError) as caught:
        kernel(z.partition(1), *[tw.zeros(1)] * len(NAMES), 5)
        tw.synchronize()
    assert str(caught.value).startswith(text)


def test_a_tuned_kernel_may_have_parameters_named_like_options(real_device):
    @tw.autotune(self=[4, 8])
    @tw.kernel
    def δ(self: tw.Out, target: tw.In):
        self.store(target.load_like(self))

    δ(z := tw.zeros(8), target=tw.ones(8))
    assert z.tolist() == [1] * 8 and "tw__" in δ.compile(z, tw.ones(8)).cuda
