import subprocess
import sys

import pytest
from kernels import add
from support import ROOT, output_of

import tilewright as tw
from tilewright.backends.cuda.codegen import nvrtc as compiler
from tilewright.backends.cuda.codegen import printer

pytestmark = pytest.mark.usefixtures("nvrtc")


def compile_afresh():
    return tw.kernel(add.__wrapped__).compile(tw.zeros(4).partition(4), tw.zeros(4), tw.zeros(4))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_compilation_comes_from_the_cache(folder, monkeypatch):
    first = compile_afresh()
    monkeypatch.setattr(compiler, "_run", None)
    assert compile_afresh() == first


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cubin = compile_afresh().cubin
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_afresh().cubin == cubin and entry.read_bytes().endswith(cubin)


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file is in the way, which stops even root")
    assert compile_afresh().cubin


def test_a_failure_of_nvrtc_names_kernel_target_and_reason(folder, monkeypatch):
    monkeypatch.setattr(printer, "_prelude", lambda: "#error no good")
    with pytest.raises(tw.CompileError, match="(?s)`add` for sm_90a.*no good"):
        compile_afresh()


def test_eight_processes_fill_one_cache(folder, monkeypatch):
    script = (
        "import tilewright as tw, kernels; x = tw.zeros(4); print(len(kernels.add.compile(x.partition(4), x, x).cubin))"
    )
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'src'}:{ROOT / 'examples'}")
    running = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(8)]
    assert {process.communicate()[0].strip() for process in running} == {output_of("-c", script)}
    assert len(list(folder.iterdir())) == 2  # the cubin and the artifact
