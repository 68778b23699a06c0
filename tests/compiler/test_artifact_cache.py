"""The disk cache of artifacts: when it serves, when it must not, and what becomes of a bad entry."""

import json
import shutil
import struct

import kernels
import pytest
from support import building_every_artifact, output_of

import tilewright as tw
from tilewright import cuda_libraries, disk_cache
from tilewright.compiler import cache, driver, toolchain
from tilewright.compiler.artifact import Artifact
from tilewright.compiler.fingerprint import fingerprint
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice

pytestmark = pytest.mark.usefixtures("nvrtc")


@pytest.fixture(autouse=True)
def artifact_cache(tmp_path, monkeypatch):
    """Unlike all other tests, these use the real cache, in a folder of their own."""
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def lowerings(monkeypatch):
    """Each run of the back end."""
    runs, lower = [], driver.lower

    def counting(program, setting):
        runs.append(program.name)
        return lower(program, setting)

    monkeypatch.setattr(driver, "lower", counting)
    return runs


def add_afresh():
    """A kernel object that has compiled nothing yet, and its arguments."""
    return tw.kernel(kernels.add.__wrapped__), (tw.zeros(4).partition(4), tw.zeros(4), tw.zeros(4))


def compile_afresh():
    kernel, args = add_afresh()
    return kernel.compile(*args)


def artifact_key(folder):
    (key,) = (entry.name for entry in folder.iterdir() if disk_cache.read(entry.name).startswith(b"{"))
    return key


def test_a_cached_artifact_spares_the_back_end(lowerings):
    (first, args), (second, _) = add_afresh(), add_afresh()
    assert first.compile(*args) == second.compile(*args) and first.explain(*args) == second.explain(*args)
    assert lowerings == ["add"]


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(artifact_cache, lowerings, damage):
    first = compile_afresh()
    entry = artifact_cache / artifact_key(artifact_cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_afresh() == compile_afresh() == first and len(lowerings) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda header: {**header, "a_newer_field": 1},
        lambda header: {**header, "block": {"BlockShape": [128]}},
        lambda header: {**header, "block": {"Popen": ["true"]}},
        lambda header: list(header),
    ],
)
def test_an_entry_of_another_format_is_rebuilt(artifact_cache, lowerings, change):
    first = compile_afresh()
    key = artifact_key(artifact_cache)
    header, _, cubin = disk_cache.read(key).partition(b"\0")
    disk_cache.write(key, json.dumps(change(json.loads(header))).encode() + b"\0" + cubin)
    assert compile_afresh() == first and len(lowerings) == 2
    assert Artifact.from_bytes(disk_cache.read(key)).cubin == first.cubin


def test_a_cache_that_cannot_be_written_is_done_without(artifact_cache, lowerings):
    artifact_cache.write_text("a file is in the way, which stops even root")
    assert compile_afresh().cubin and compile_afresh().cubin and len(lowerings) == 2


def test_the_emulator_lowers_afresh_and_stores_no_artifact(artifact_cache, lowerings, monkeypatch):
    monkeypatch.setitem(devices.OPEN, "cpu", HostDevice(emulates="sm_90a"))
    kernel, args = add_afresh()
    kernel(*args)
    assert not any(disk_cache.read(entry.name).startswith(b"{") for entry in disk_cache.entries())
    compile_afresh()
    kernel, args = add_afresh()
    kernel(*args)
    assert len(lowerings) == 3


def test_a_patched_compiler_is_neither_masked_nor_cached(monkeypatch):
    honest, lower = compile_afresh(), driver.lower

    def renaming(program, setting):
        lowered = lower(program, setting)
        lowered.program.name = "patched"
        return lowered

    with monkeypatch.context() as patch, building_every_artifact():
        patch.setattr(driver, "lower", renaming)
        assert "tw_patched" in compile_afresh().cuda
    assert compile_afresh() == honest


SOURCE = """import tilewright as tw
@tw.kernel
def kernel(z: tw.Out, x: tw.In, n: int):
    a = tw.unsafe.asm("mov.f32 %0, %1;", x.load_like(z), returns=tw.float32)
    assert x[n] < 9, "too large"
    print("seen", n)
    z.store(tw.maximum(a, ZERO) * 0.1)
ZERO = 0.0
"""


@pytest.fixture
def key_of(tmp_path, monkeypatch):
    """Gives the cache's key for `SOURCE` with some changes, and compiles nothing."""

    def stop_at_the_key(inputs, build):
        raise LookupError(cache.key_of(inputs))

    def find(edit=("", ""), file="kernel.py", x=None, piece=64, n=1, target="sm_90a", **hints):
        path, source, names = tmp_path / file, SOURCE.replace(*edit), {}
        path.write_text(source)
        exec(compile(source, path, "exec"), names)
        x = tw.zeros(64) if x is None else x
        with pytest.raises(LookupError) as stopped:
            names["kernel"].using(**hints).compile(tw.zeros(64).partition(piece), x, n, target=target)
        return stopped.value.args[0]

    monkeypatch.setattr(cache, "fetch", stop_at_the_key)
    return find


CHANGES = {
    "an operation": lambda: {"edit": ("maximum", "minimum")},
    "a constant's last bit": lambda: {"edit": ("0.1", "0.10000001")},
    "the sign of a zero that no line shows": lambda: {"edit": ("ZERO = 0.0", "ZERO = -0.0")},
    "inline PTX": lambda: {"edit": ("mov.f32", "abs.f32")},
    "an assert's message": lambda: {"edit": ("too large", "too great")},
    "printed text": lambda: {"edit": ("seen", "sent")},
    "line numbers": lambda: {"edit": ("@tw.kernel", "\n@tw.kernel")},
    "a comment, which errors show": lambda: {"edit": ('"too large"', '"too large"  # why')},
    "the file": lambda: {"file": "other.py"},
    "the decorator's options": lambda: {"edit": ("@tw.kernel", "@tw.kernel(ordered=True)")},
    "the piece": lambda: {"piece": 32},
    "alignment": lambda: {"x": tw.zeros(65)[1:]},
    "strides": lambda: {"x": tw.zeros(128)[::2]},
    "the verdict": lambda: {"n": 65},
    "an integer's divisibility": lambda: {"n": 16},
    "the target": lambda: {"target": "sm_80"},
    "a hint": lambda: {"warps": 2},
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_input_changes_the_key(key_of, name):
    assert key_of() == key_of() != key_of(**CHANGES[name]())


def test_arguments_that_compile_alike_share_a_key(key_of):
    assert key_of() == key_of(n=3, x=tw.ones(64))


@pytest.mark.parametrize(
    ("module", "name", "other"), [(toolchain, "SOURCE_DIGEST", "0" * 64), (cuda_libraries, "nvrtc_file", lambda: "new")]
)
def test_the_toolchain_changes_the_key(key_of, monkeypatch, module, name, other):
    before = key_of()
    monkeypatch.setattr(module, name, other)
    assert key_of() != before


def test_a_fingerprint_sees_bits_and_nesting_and_refuses_what_it_does_not_know():
    quiet, other = (struct.unpack("<d", struct.pack("<Q", 0x7FF8 << 48 | payload))[0] for payload in (0, 1))
    items = [quiet, other, 0.0, -0.0, 0, False, "0", None, [[1], 2], [1, [2]], ["a,b"], ["a", "b"]]
    assert len(set(map(fingerprint, items))) == len(items)
    with pytest.raises(TypeError, match="has no fingerprint"):
        fingerprint(object())


def test_the_source_digest_follows_contents_alone(tmp_path):
    package = tmp_path / "tilewright"
    shutil.copytree(tw.__path__[0], package)
    (package / "__pycache__").mkdir(exist_ok=True)
    (package / "__pycache__/new.pyc").write_bytes(b"0")
    digests = [toolchain.source_digest(package)]
    assert digests == [toolchain.SOURCE_DIGEST]
    for file in (package / "backends/cuda/lower.py", next(package.rglob("*.cuh"))):
        file.write_text(file.read_text() + "\n")
        digests.append(toolchain.source_digest(package))
    assert len(set(digests)) == 3


def test_a_new_process_runs_neither_the_back_end_nor_nvrtc():
    script = """
        import hashlib, sys
        import kernels
        import tilewright as tw
        from tilewright.compiler import driver

        @tw.thread_kernel(threads=64)
        def scan(out: tw.Out, x: tw.In, n: int):
            block, first, second = tw.this_block(), tw.local(2), tw.local(2)
            first[0] = x[block.rank + n]
            chosen = first if n > 2 else second
            out[block.rank] = tw.coop.scan(block, chosen[0])

        if sys.argv[1] == "warm":
            driver.lower = None
        o, x = tw.zeros((1, 1, 128, 64), tw.bfloat16), tw.zeros(64)
        results = kernels.attention.compile(o.partition(o.shape), o, o, o, 0.1), scan.compile(x.partition(64), x, 1)
        assert ("libnvrtc" not in open("/proc/self/maps").read()) == (sys.argv[1] == "warm")
        print([hashlib.sha256(result.cubin).hexdigest() for result in results])
    """
    assert output_of("-c", script, "cold", PYTHONHASHSEED="1") == output_of("-c", script, "warm", PYTHONHASHSEED="2")
