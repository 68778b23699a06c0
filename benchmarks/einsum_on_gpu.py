"""`tw.einsum` beside `torch.einsum`, with every bit of each type: TF32 is off."""

import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from harness import Figure, device_seconds, rehearsed, require_close

import tilewright as tw

_TOLERANCES = {torch.float32: 1e-4, torch.complex128: 1e-12}


class Case(NamedTuple):
    name: str
    subscripts: str
    lengths: str  # such as "ij=512 k=64"

    def shapes(self) -> list[list[int]]:
        groups = (group.split("=") for group in self.lengths.split())
        lengths = {label: int(length) for labels, length in groups for label in labels}
        return [[lengths[label] for label in term] for term in self.subscripts.partition("->")[0].split(",")]


CONTRACTIONS = [
    Case("attention scores", "bqhd,bkhd->bhqk", "b=4 h=16 qk=1024 d=128"),
    Case("attention values", "bhqk,bkhd->bqhd", "b=4 h=16 qk=1024 d=128"),
    Case("batched products", "bij,bjk->bik", "b=64 ijk=512"),
    Case("a mode product", "ijk,jl->ilk", "ijkl=320"),
    Case("an MPS transfer", "ab,asc,bsd->cd", "abcd=1024 s=4"),
    Case("an MPO environment", "awb,asc,wstv,btd->cvd", "abcd=768 st=2 wv=5"),
    Case("a two-site update", "asb,btc,stuv->auvc", "abc=1024 stuv=3"),
    Case("a coupled-cluster ladder", "abcd,cdij->abij", "abcd=80 ij=24"),
    Case("a coupled-cluster ring", "acik,kbcj->abij", "abc=100 ijk=28"),
    Case("coupled-cluster triples", "dabi,dcjk->abcijk", "abc=32 ijk=12 d=256"),
]
THIN = [
    Case("a dot product", "i,i->", f"i={1 << 25}"),
    Case("batched dots", "bi,bi->b", f"b={1 << 19} i=64"),
    Case("matrix by vector", "ij,j->i", "ij=8192"),
    Case("vector by matrix", "i,ij->j", "ij=8192"),
    Case("tiny matrices", "bij,bjk->bik", f"b={1 << 21} ijk=3"),
    Case("small matrices", "bij,bjk->bik", f"b={1 << 17} ijk=16"),
    Case("an outer product", "i,j->ij", "ij=8192"),
    Case("a gate", "asc,ts->atc", "ac=4096 st=2"),
    Case("a Gram matrix of 4", "ki,kj->ij", f"k={1 << 23} ij=4"),
    Case("a Gram matrix of 64", "ki,kj->ij", f"k={1 << 19} ij=64"),
    Case("the trace of a product", "ij,ji->", "ij=6000"),
]
MATRICES = [
    Case("plain", "ik,kj->ij", "ijk=3072"),
    Case("the right transposed", "ik,jk->ij", "ijk=3072"),
    Case("the left transposed", "ki,kj->ij", "ijk=3072"),
    Case("both transposed", "ki,jk->ij", "ijk=3072"),
    Case("odd sides", "ik,kj->ij", "ijk=3071"),
]


def _figure(case: Case, dtype: torch.dtype) -> Figure:
    torch.backends.cuda.matmul.allow_tf32 = False
    operands = [torch.randn(shape, device="cuda", dtype=dtype) for shape in case.shapes()]
    name = f"{case.name}, {case.subscripts}, {str(dtype).removeprefix('torch.')}"
    ours = functools.partial(tw.einsum, case.subscripts, *map(tw.from_dlpack, operands))
    peer = functools.partial(torch.einsum, case.subscripts, *operands)
    results = torch.from_dlpack(ours()), peer()
    require_close(name, *(torch.view_as_real(x) if x.is_complex() else x for x in results), _TOLERANCES[dtype])
    del results
    seconds = device_seconds([ours, peer], rounds=3, calls=4, pause=0.3)
    return Figure(name, "ms", seconds[0] * 1e3, "PyTorch", seconds[1] * 1e3, None)


def _figures(cases: Sequence[Case]) -> Iterator[Figure]:
    return (_figure(case, dtype) for dtype in _TOLERANCES for case in cases)


def _parts(cases: Sequence[Case]) -> list[functools.partial[Iterator[Figure]]]:
    return [functools.partial(_figures, cases[first : first + 3]) for first in range(0, len(cases), 3)]


@rehearsed(*_parts(CONTRACTIONS))
def contractions() -> Iterator[Figure]:
    figures = list(_figures(CONTRACTIONS))
    yield from figures
    ours, peer = (statistics.geometric_mean(times) for times in zip(*((x.ours, x.peer) for x in figures), strict=True))
    yield Figure(f"einsum, the geometric mean of those {len(figures)}", "ms", ours, "PyTorch", peer, 0.85)


@rehearsed(*_parts(THIN))
def thin_contractions() -> Iterator[Figure]:
    return _figures(THIN)


@rehearsed(*_parts(MATRICES))
def transposed_matrices() -> Iterator[Figure]:
    return _figures(MATRICES)


BENCHMARKS = [contractions, thin_contractions, transposed_matrices]
