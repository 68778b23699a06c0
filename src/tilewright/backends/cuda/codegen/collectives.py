"""Prints the votes, matches and shuffles of a group of threads, and a thread kernel's `sync`."""

from __future__ import annotations

import itertools

from tilewright.backends.cuda.codegen.base import Context, OpPrinter
from tilewright.backends.cuda.codegen.c_types import c_type, word_type
from tilewright.ir.core import Op
from tilewright.ir.ops.groups import Collective, Match, Shuffle, Sync, Vote
from tilewright.ir.ops.threads import ShuffleXor
from tilewright.ir.program import may_wait
from tilewright.ir.threads import BLOCK, WARP


class Collectives(OpPrinter):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        ops = context.lowered.program.body.walk()
        self._after_spin_loop = set(itertools.dropwhile(lambda op: not _holds_spin_loop(op), ops))

    def on_sync(self, op: Sync) -> None:
        if op.size == BLOCK:
            self._reconverge(op)
            self.out.line("__syncthreads();")
        else:
            self.out.line(f"__syncwarp({self._member_mask(op)});")

    def on_vote(self, op: Vote) -> list[str]:
        self._reconverge(op)
        flag = self.out.scalar(op.flag)
        if op.size == BLOCK:
            return self._own_bits(op, f"__syncthreads_or({flag})")
        return self._own_bits(op, f"__ballot_sync({self._member_mask(op)}, {flag})")

    def on_match(self, op: Match) -> list[str]:
        self._reconverge(op)
        return self._own_bits(op, f"__match_any_sync({self._member_mask(op)}, {self.out.scalar(op.value)})")

    def on_shuffle(self, op: Shuffle) -> list[str]:
        self._reconverge(op)
        out, dtype = self.out, op.result.dtype
        function = "__shfl_sync" if op.mode == "index" else f"__shfl_{op.mode}_sync"
        (word,) = out.pack(out.elements[op.value], dtype)
        call = f"{function}({self._member_mask(op)}, {word}, {out.scalar(op.source)}, {op.size})"
        return out.unpack([out.declare(c_type(word_type(dtype)), call)], dtype, 1)

    def on_shuffle_xor(self, op: ShuffleXor) -> list[str]:
        out, dtype = self.out, op.result.dtype
        elements = out.elements[op.value]
        distinct = list(dict.fromkeys(elements))
        ctype = c_type(word_type(dtype))
        words = [out.declare(ctype, f"__shfl_xor_sync(~0u, {word}, {op.mask})") for word in out.pack(distinct, dtype)]
        shuffled = dict(zip(distinct, out.unpack(words, dtype, len(distinct)), strict=False))
        return [shuffled[element] for element in elements]

    def _member_mask(self, op: Collective) -> str:
        """Spell the mask of the lanes that arrive together. A constant one makes the instruction cheaper."""
        if op.present >= WARP:
            mask = "~0u"
        else:
            mask = f"{_low_bits(op.present)} << {_first_lane(op.present)}"
        in_last_warp = self.lowered.threads % WARP
        if in_last_warp:
            in_full_warps = self.lowered.threads - in_last_warp
            mask = f"({mask}) & (threadIdx.x < {in_full_warps} ? ~0u : {_low_bits(in_last_warp)})"
        return mask

    def _reconverge(self, op: Collective) -> None:
        """Bring the members together explicitly, if some may have been spinning.

        ptxas may move an instruction's own wait for its warp above earlier stores, such as one that frees a lock on
        which other lanes spin. An explicit wait stays where it is.
        """
        if op in self._after_spin_loop:
            # Given a run-time mask, ptxas copies a block's barrier, and synccheck then sees warps at different ones.
            mask = "" if op.size == BLOCK else self._member_mask(op)
            self.out.line(f"__syncwarp({mask});")

    def _own_bits(self, op: Collective, ballot: str) -> list[str]:
        """Cut the bits of this thread's group out of a whole warp's."""
        if op.size < WARP:
            ballot = f"{ballot} >> {_first_lane(op.size)} & {_low_bits(op.size)}"
        return [self.out.declare("u32", ballot)]


def _holds_spin_loop(op: Op) -> bool:
    return op.is_loop and any(map(may_wait, op.walk()))


def _low_bits(count: int) -> str:
    return f"{2**count - 1}u"


def _first_lane(size: int) -> str:
    """Spell the first lane of this thread's group, whose size is a power of two."""
    return f"(threadIdx.x & {WARP - size})"
