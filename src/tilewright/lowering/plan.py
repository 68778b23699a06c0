"""Decides a kernel's resources before any code is made: threads, matrix engines and which products overlap."""

from __future__ import annotations

from tilewright.errors import CompileError
from tilewright.ir.core import Op, Value, users
from tilewright.ir.operations import POINTWISE
from tilewright.ir.program import Program
from tilewright.ir.threads import WARP, WARPGROUP
from tilewright.lowering.access import Accesses
from tilewright.lowering.engines import Engine, why_not_tensor_cores
from tilewright.lowering.layouts import axis_bits, inverted, log2, projection
from tilewright.lowering.streams import Streams, source_load, tile_bytes
from tilewright.lowering.target import Setting

REARRANGING = ("reshape", "permute", "broadcast")
_REGISTER_FILE_BYTES = 256 * 1024
_MAX_RECOMPUTED_DEPTH = 16
_SMALL_PIECE = 512  # elements; one warp takes such a piece, and a block takes several
_WARPS_OF_SMALL_PIECES = 4


class Plan:
    def __init__(self, program: Program, setting: Setting, no_streams: str = "") -> None:
        """`no_streams` is a reason to load nothing by TMA."""
        self.program, self.setting = program, setting
        self.ops = list(program.body.walk())
        self.notes: list[str] = []
        self.accesses = Accesses(setting, self.ops)
        self.streams = Streams(program, setting, self.accesses, "the kernel is ordered" * program.ordered or no_streams)
        self.recomputed = _recomputed(self.ops)
        self.engines = {op: self._engine(op) for op in self.ops if op.kind == "dot"}
        self.chained = any(_comes_from_product(dot.args[0]) for dot in self.engines)
        self._refuse_oversized_tiles()
        self.threads = self._threads()
        self.thread_bits = log2(self.threads)
        self.overlapped = self._overlapped()
        small = self.threads == WARP and self._largest() <= _SMALL_PIECE and not self.engines and not program.ordered
        self.pieces_per_block = _WARPS_OF_SMALL_PIECES if small else 1
        for load, refusal in self.streams.refusals.items():
            self.note(load, f"`{load.args[0].op.attrs['root'].name}` is not loaded by TMA: {refusal}")

    def note(self, op: Op, text: str) -> None:
        self.notes.append(f"line {op.location.line}: {text}" if op.location else text)

    def contiguous_axis(self, operand: Value) -> int:
        """The axis of a streamed matrix that is contiguous in memory."""
        load = source_load(operand)
        assert load is not None
        bit = inverted(bits_in_load(operand))[self.accesses.of(load).inner_bits[0]]
        return int(bit in axis_bits(operand.shape)[1])

    def _engine(self, dot: Op) -> Engine:
        left, right, _ = dot.args
        engine: Engine = "fma"
        if not (reason := why_not_tensor_cores(dot)):
            engine = "mma.sync"
            streamed = [(x, k_axis) for x, k_axis in ((left, 1), (right, 0)) if self.streams.is_streamed(x)]
            if not self.setting.target.hopper:
                reason = "wgmma needs sm_90a"
            elif not streamed:
                reason = "neither operand is loaded by TMA"
            elif left.shape[0] < 64:
                reason = "wgmma needs at least 64 rows"
            elif left.dtype.size != 2 and any(self.contiguous_axis(x) != k_axis for x, k_axis in streamed):
                reason = f"wgmma needs {left.dtype} operands to be contiguous along K"
            else:
                engine = "wgmma"
        sizes = "x".join(map(str, (*dot.result.shape, left.shape[-1])))
        self.note(dot, f"{sizes} {left.dtype} product through {engine}" + (f" ({reason})" if reason else ""))
        return engine

    def _refuse_oversized_tiles(self) -> None:
        for op in self.ops:
            for value in op.results:
                held = value not in self.recomputed and not self.streams.is_streamed(value)
                limit = _REGISTER_FILE_BYTES // (1 if self.engines.get(op, "fma") == "fma" else 2)
                if held and tile_bytes(value) > limit:
                    size = f"{tile_bytes(value) // 1024} KiB, and the limit here is {limit // 1024} KiB"
                    message = (
                        f"a {value.dtype} tile of shape {value.shape} cannot fit in a block's registers: it is {size}"
                    )
                    raise CompileError(message, "Use smaller pieces, or loop over smaller tiles.", op.location)

    def _largest(self) -> int:
        tiles = (value for op in self.ops for value in op.results if not self.streams.is_streamed(value))
        return max((value.size for value in tiles), default=1)

    def _threads(self) -> int:
        wgmma = [dot.result for dot, engine in self.engines.items() if engine == "wgmma"]
        largest = self._largest()
        if self.setting.hints.warps is not None:
            # A hint may not leave a thread so many elements that compiling takes minutes.
            threads = max(WARP << log2(self.setting.hints.warps), largest // 256)
        elif wgmma:
            large = any(tile.size >= 128 * 128 and (tile.shape[0] >= 128 or tile.size > 64 * 256) for tile in wgmma)
            threads = max(WARPGROUP << large, largest // 128)
        elif self.engines:
            threads = max(min(max(largest // 32, 64), 256), largest // 128)
        else:
            threads = WARP if largest <= _SMALL_PIECE else max(min(largest // 8, 256), largest // 32)
        return min(max(threads, WARPGROUP if wgmma else WARP), 512 if self.streams.rings else 1024)

    def _overlapped(self) -> dict[Op, list[Op]]:
        """For each loop that only accumulates, its products. They stay in flight into the next trip."""
        readers, found = users(self.program.body), {}
        for loop in (op for op in self.ops if op.kind == "for"):
            body = loop.regions[0]
            dots = [op for op in body.walk() if self.engines.get(op) == "wgmma"]
            jumps = [op for op in body.walk() if op.attrs.get("target") is loop.attrs["label"]]
            if not dots or loop.escapes() or jumps != body.ops[-1:]:
                continue
            carried = dict(zip(loop.carried, jumps[0].args, strict=True))
            if all(
                dot in body.ops
                and all(map(self.streams.is_streamed, dot.args[:2]))
                and carried.get(dot.args[2]) is dot.result
                and (readers[dot.args[2]], readers[dot.result]) == ([dot], jumps)
                for dot in dots
            ) and all(
                self.engines[user] == "wgmma"
                for ring in self.streams.rings
                if ring.loads[0] in body.ops
                for user in ring.dots
            ):
                found[loop] = dots
        return found


def bits_in_load(operand: Value) -> dict[int, int]:
    """For a rearranged load, the loaded tile's index bit for each of its own."""
    bits = {1 << i: 1 << i for i in range(log2(operand.size))}
    while operand.op.kind != "load":
        back = inverted(projection(operand.op))
        bits, operand = {own: back[bit] for own, bit in bits.items()}, operand.op.args[0]
    return bits


def _recomputed(ops: list[Op]) -> set[Value]:
    """The cheap tiles, such as ranges and masks, which are made afresh in each layout that needs them."""
    depth: dict[Value, int] = {}
    for op in ops:
        if op.kind == "arange" or op.kind in POINTWISE or op.kind in REARRANGING:
            tiles = [arg for arg in op.args if arg.shape]
            if op.result.shape and all(
                depth.get(tile, _MAX_RECOMPUTED_DEPTH) < _MAX_RECOMPUTED_DEPTH for tile in tiles
            ):
                depth[op.result] = 1 + max((depth[tile] for tile in tiles), default=0)
    return set(depth)


def _comes_from_product(value: Value) -> bool:
    pending, seen = [value], set()
    while pending:
        op = pending.pop().op
        if op.kind == "dot" or (op.kind == "if" and op.results):
            return True
        if op not in seen and op.kind in POINTWISE:
            seen.add(op)
            pending += [arg for arg in op.args if arg.shape]
    return False
