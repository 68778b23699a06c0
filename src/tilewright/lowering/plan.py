"""Decides a kernel's resources before any code is made: threads, matrix engines and which products overlap."""

from __future__ import annotations

from tilewright.backends.cuda.setting import Setting
from tilewright.dtypes import DType
from tilewright.errors import CompileError
from tilewright.ir.core import REGION_PARAMETER, Op, Value, users
from tilewright.ir.operations import POINTWISE
from tilewright.ir.program import Program, root_of
from tilewright.ir.threads import WARP, WARPGROUP
from tilewright.lowering.access import Accesses
from tilewright.lowering.engines import STEP_BYTES, Engine, Sides, operand_type, why_not_tensor_cores
from tilewright.lowering.layouts import axis_bits, inverted, log2, projection
from tilewright.lowering.streams import Streams, source_load, tile_bytes

REARRANGING = ("reshape", "permute", "broadcast")
# For this many computing threads, the registers that each copying and each computing thread keeps.
REGISTER_SPLIT = {256: (40, 232), 512: (32, 112)}
_REGISTER_FILE_BYTES = 256 * 1024
_WORK_WORTH_TURNS = 256  # multiplications in a trip, for each element of its largest result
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
        dots = [op for op in self.ops if op.kind == "dot"]
        self.chained = any(_comes_from_product(dot.args[0]) or dot.args[0].op is REGION_PARAMETER for dot in dots)
        self.swapped: set[Op] = set()  # products that are computed as their transpose
        self.promoted: set[Op] = set()  # float8 ones, whose short partial sums are added up in float32
        self.engines = {dot: self._engine(dot) for dot in dots}
        self._refuse_oversized_tiles()
        self.threads = self._threads()
        self.thread_bits = log2(self.threads)
        self.registers = REGISTER_SPLIT.get(self.threads, (0, min(_REGISTER_FILE_BYTES // 4 // self.threads, 255)))[1]
        self.overlapped = self._overlapped()
        self.refills = self._refills()
        self.turn_taking = [loop for loop in dict.fromkeys(self.refills.values()) if self._draw_numbers(loop)]
        small = self.threads == WARP and self._largest() <= _SMALL_PIECE and not self.engines and not program.ordered
        self.pieces_per_block = _WARPS_OF_SMALL_PIECES if small else 1
        for load, refusal in self.streams.refusals.items():
            self.note(load, f"`{root_of(load).name}` is not loaded by TMA: {refusal}")

    def note(self, op: Op, text: str) -> None:
        self.notes.append(f"line {op.location.line}: {text}" if op.location else text)

    def contiguous_axis(self, operand: Value) -> int:
        """The axis of a streamed matrix that is contiguous in memory."""
        load = source_load(operand)
        assert load is not None
        bit = inverted(bits_in_load(operand))[self.accesses.of(load).inner_bits[0]]
        return int(bit in axis_bits(operand.shape)[1])

    def sides(self, dot: Op) -> Sides:
        return Sides.of(dot, swapped=dot in self.swapped)

    def operand_type(self, dot: Op) -> DType:
        return dot.args[0].dtype if dot in self.promoted else operand_type(dot)

    def is_read_by_wgmma(self, load: Op) -> bool:
        """Whether no thread reads a streamed tile itself."""
        dots = self.streams.batch_of[load].dots
        in_place = (self.engines[dot] == "wgmma" and self.operand_type(dot) is load.result.dtype for dot in dots)
        return load not in self.streams.converted and all(in_place)

    def _engine(self, dot: Op) -> Engine:
        reason = self._why_not_wgmma(dot)
        engine: Engine = "wgmma" if not reason else "fma" if why_not_tensor_cores(dot) else "mma.sync"
        reason = why_not_tensor_cores(dot) or reason
        if dot in self.swapped:
            reason = "as its transpose, which suits the instruction's shapes and registers"
        if dot in self.promoted:
            reason += "; " * bool(reason) + "partial sums are added up in float32"
        elif not reason and operand_type(dot) is not dot.args[0].dtype:
            reason = "as float16: float8 needs both operands by TMA, contiguous along K"
        sizes = "x".join(map(str, (*dot.result.shape, dot.args[0].shape[-1])))
        self.note(dot, f"{sizes} {dot.args[0].dtype} product through {engine}" + (f" ({reason})" if reason else ""))
        return engine

    def _why_not_wgmma(self, dot: Op) -> str:
        (left, right, _), streams, dtype = dot.args, self.streams, operand_type(dot)
        if reason := why_not_tensor_cores(dot) or "wgmma needs sm_90a" * (not self.setting.target.wgmma):
            return reason
        if not any(streams.is_streamed(x) or streams.is_converted(x) for x in (left, right)):
            return "neither operand is loaded by TMA"
        along_k = [self.contiguous_axis(x) == k_axis for x, k_axis in ((left, 1), (right, 0)) if streams.is_streamed(x)]
        if dtype.size != 2 and not all(along_k):
            return f"wgmma needs {dtype} operands to be contiguous along K"
        # Only the left operand can come from registers, and only the right one can be narrow.
        rows, columns = dot.result.shape
        swap_pays = rows < 64 or (streams.is_converted(right) and not streams.is_converted(left))
        if swap_pays and columns >= 64 and streams.is_streamed(left) and not self.chained:
            self.swapped.add(dot)
        elif rows < 64:
            return "wgmma needs at least 64 rows"
        if dtype is not left.dtype and along_k == [True, True] and left.shape[1] >= STEP_BYTES:
            self.promoted.add(dot)
        return ""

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
            large = any(
                tile.size >= 128 * 128 and (tile.shape[tile.op in self.swapped] >= 128 or tile.size > 64 * 256)
                for tile in wgmma
            )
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
                and dot not in self.promoted
                and all(map(self.streams.is_streamed, dot.args[:2]))
                and carried.get(dot.args[2]) is dot.result
                and (readers[dot.args[2]], readers[dot.result]) == ([dot], jumps)
                for dot in dots
            ) and all(
                load in body.ops and self.is_read_by_wgmma(load) and len(self.streams.ring_of[batch].batches) == 1
                for load, batch in self.streams.batch_of.items()
                if load in body.walk()
            ):
                found[loop] = dots
        return found

    def _refills(self) -> dict[Op, Op]:
        """Where a loop carries a product's left operand, the operation that makes the next one, and that loop."""
        found: dict[Op, Op] = {}
        for loop in (op for op in self.ops if op.kind == "for" and op.regions[0].ops[-1].kind == "exit"):
            body = loop.regions[0].ops
            lefts = {op.args[0] for op in body if self.engines.get(op) == "wgmma"}
            found |= {new.op: loop for old, new in zip(loop.carried, body[-1].args, strict=False) if old in lefts}
        return found

    def _draw_numbers(self, loop: Op) -> bool:
        body = loop.regions[0].ops
        dots = [inner for op in body for inner in op.walk() if inner.kind == "dot"]
        head = body[: max(i for i, op in enumerate(body) if dots[-1] in op.walk()) + 1]
        work = sum(dot.result.size * dot.args[0].shape[-1] for dot in dots) // max(dot.result.size for dot in dots)
        reason = ""
        if self.threads != 2 * WARPGROUP:
            reason = "there are not two"
        elif any(op.regions for op in head):
            reason = "a trip does not start its products in one straight run"
        elif work < _WORK_WORTH_TURNS:
            reason = "the element-wise work outlasts the products"
        self.note(
            loop, f"warpgroups do not take turns: {reason}" if reason else "pipeline: the two warpgroups take turns"
        )
        return not reason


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
