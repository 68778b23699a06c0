"""Loops that stream an input, as one would first write them and with no hints, beside a copy's bandwidth."""

import functools
import math
from collections.abc import Iterator

import torch
from decoding_on_gpu import bandwidth
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import random

import tilewright as tw


@tw.kernel
def by_product(y: tw.Out, w: tw.In, x: tw.In, BK: tw.Const) -> None:
    rows, parts = w.tiles((y.shape[0], BK)), x.tiles(BK)
    total = tw.zeros(y.shape)
    for k in range(rows.count[1]):
        total += rows[y.index[0], k] @ parts[k]
    y.store(total)


@tw.kernel
def gated(y: tw.Out, w: tw.In, gate: tw.In, x: tw.In, BK: tw.Const) -> None:
    total = level = tw.zeros(y.shape)
    for start in range(0, x.shape[0], BK):
        part, corner, shape = x.load(start, BK).astype(tw.float32), (y.offset[0], start), (y.shape[0], BK)
        total += (w.load(corner, shape) * part).sum(axis=1)
        level += (gate.load(corner, shape) * part).sum(axis=1)
    y.store(total * level * tw.sigmoid(level))


@tw.kernel
def variance(y: tw.Out, x: tw.In, BK: tw.Const) -> None:
    total = squares = tw.zeros(y.shape)
    for start in range(0, x.shape[1], BK):
        chunk = x.load((y.offset[0], start), (y.shape[0], BK)).astype(tw.float32)
        total += chunk.sum(axis=1)
        squares += (chunk * chunk).sum(axis=1)
    y.store(squares / x.shape[1] - (total / x.shape[1]) ** 2)


@tw.kernel
def column_sums(y: tw.Out, x: tw.In, BK: tw.Const) -> None:
    total = tw.zeros(y.shape)
    for start in range(0, x.shape[0], BK):
        total += x.load((start, y.offset[0]), (BK, y.shape[0])).sum(axis=0)
    y.store(total)


@tw.kernel
def logsumexp(y: tw.Out, x: tw.In, BK: tw.Const) -> None:
    top, total = tw.full(y.shape, -math.inf, tw.float32), tw.zeros(y.shape)
    for start in range(0, x.shape[1], BK):
        chunk = x.load((y.offset[0], start), (y.shape[0], BK), fill=-math.inf).astype(tw.float32)
        new = tw.maximum(top, chunk.max(axis=1))
        top, total = new, total * tw.exp(top - new) + tw.exp(chunk - new[:, None]).sum(axis=1)
    y.store(top + tw.log(total))


@tw.kernel
def argmax(y: tw.Out, x: tw.In, BK: tw.Const) -> None:
    top, place = tw.full(y.shape, -math.inf, tw.float32), tw.zeros(y.shape, tw.int64)
    for start in range(0, x.shape[1], BK):
        chunk = x.load((y.offset[0], start), (y.shape[0], BK), fill=-math.inf)
        best = chunk.max(axis=1)
        top, place = tw.maximum(top, best), tw.where(best > top, start + chunk.argmax(axis=1), place)
    y.store(place)


@rehearsed()
def first_drafts() -> Iterator[Figure]:
    w, gate, x, limit = random(16384, 8192), random(16384, 8192), random(8192), bandwidth()
    wide, long, vector = w.float(), w.view(512, -1), x.float()
    cases = [
        ("w @ x", by_product, (w, x), (16, 256), wide @ vector),
        (
            "a gated pair",
            gated,
            (w, gate, x),
            (4, 512),
            wide @ vector * torch.nn.functional.silu(gate.float() @ vector),
        ),
        ("variances", variance, (w,), (1, 1024), wide.var(1, correction=0)),
        ("column sums", column_sums, (w,), (128, 64), wide.sum(0)),
        ("logsumexp", logsumexp, (w,), (1, 1024), wide.logsumexp(1)),
        ("logsumexp of long rows", logsumexp, (long,), (1, 4096), wide.view_as(long).logsumexp(1)),
        ("argmax", argmax, (w,), (1, 1024), wide.argmax(1).float()),
    ]
    for name, kernel, inputs, (piece, step), expected in cases:
        y = torch.full_like(expected, math.nan)
        run = functools.partial(kernel, tw.partition(y, piece), *inputs, step)
        [seconds] = device_seconds([run], rounds=3)
        require_close(name, y, expected, 1e-4)
        read = sum(each.nbytes for each in inputs)
        target = None if kernel in (logsumexp, argmax) else 0.9  # their arithmetic takes longer than their loads
        yield Figure(f"a plain loop: {name}", "GB/s", read / seconds / 1e9, "a copy", limit / 1e9, target)


BENCHMARKS = [first_drafts]
