"""Every kind of operation besides the element-wise ones, with what the verifier and the passes need to know."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tilewright.dtypes import bool_, int64
from tilewright.ir.core import Op, Value
from tilewright.ir.elementwise import ELEMENTWISE

# pure: may be shared and dropped. reads: may be dropped. effect: must stay.
Effect = Literal["pure", "reads", "effect", "control"]
Level = Literal["tile", "thread", "both"]


@dataclass(frozen=True)
class Operation:
    """`operands` names the arguments, with `*` before a list; `rule` says whether an instance is well typed."""

    name: str
    operands: str
    attrs: str = ""
    effect: Effect = "pure"
    level: Level = "both"
    rule: Callable[[Op], bool] = lambda op: True


def _fit_result(op: Op) -> bool:
    return all(arg.shape in ((), op.result.shape) for arg in op.args)


def _elementwise(op: Op) -> bool:
    row = ELEMENTWISE[op.kind]
    dtypes = {arg.dtype for arg in op.args[op.kind == "where" :]}
    dtype = op.args[-1].dtype
    return (
        _fit_result(op) and len(dtypes) == 1 and row.accepts(dtype) and op.result.dtype is row.result_type(dtype)
    ) and (op.kind != "where" or op.args[0].dtype is bool_)


def _is_flag(value: Value) -> bool:
    return value.dtype is bool_ and not value.shape


def _counts(op: Op) -> bool:
    return op.args[0].dtype is op.args[1].dtype is op.regions[0].params[0].dtype


def _broadcast(op: Op) -> bool:
    source, target = op.args[0].shape, op.result.shape
    return not source or (len(source) == len(target) and all(s in (1, t) for s, t in zip(source, target, strict=True)))


def _dot(op: Op) -> bool:
    a, b, c = op.args
    fits = a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2] and c.shape == (*a.shape[:-1], b.shape[-1])
    return fits and a.dtype is b.dtype and (c.dtype, c.shape) == (op.result.dtype, op.result.shape)


def _access(op: Op, leading: int) -> bool:
    view, indices = op.args[0], op.args[leading:]
    return (
        view.op.kind == "view"
        and len(indices) == len(view.op.attrs["axes"])
        and all(index.dtype is int64 for index in indices)
    )


_ROWS = [
    # Control. An exit to a loop starts its next trip; an exit to anything else gives that operation's results.
    Operation("if", "condition", "label", "control", rule=lambda op: _is_flag(op.args[0])),
    Operation("for", "start stop *initial", "label step", "control", rule=_counts),
    Operation("loop", "*initial", "label", "control"),
    Operation("scope", "", "label", "control"),
    Operation("exit", "*values", "target", "control"),
    # Values.
    Operation("const", "", "value"),
    Operation("argument", "", "which"),
    Operation("cast", "value", rule=_fit_result),
    Operation("bitcast", "value", rule=lambda op: _fit_result(op) and op.args[0].dtype.size == op.result.dtype.size),
    Operation("stepped", "value start stop step", level="tile"),  # `value`, which is one of range(start, stop, step)
    # Tiles.
    Operation("block_index", "", "axis", level="tile"),
    Operation("arange", "", level="tile"),
    Operation("broadcast", "value", level="tile", rule=_broadcast),
    Operation("reshape", "value", level="tile", rule=lambda op: op.args[0].size == op.result.size),
    Operation("permute", "value", "order", level="tile"),
    Operation("slice", "value", "starts steps", level="tile"),
    Operation("reduce", "*tiles", "label axes commutative", level="tile"),
    Operation("scan", "*tiles", "label axis", level="tile"),
    Operation("dot", "left right addend", level="tile", rule=_dot),
    # Memory. `load` and `store` clip to the view; `gather` trusts its mask, which holds the checks' results.
    # `forward` promises that no offset is negative while the view is enabled.
    Operation("view", "enabled *starts_and_extents", "root axes steps is_piece", level="tile"),
    Operation("load", "view fill *offsets", "forward", "reads", "tile", lambda op: _access(op, 2)),
    Operation("gather", "view mask fill *indices", effect="reads", level="tile", rule=lambda op: _access(op, 3)),
    Operation("store", "view value mask *offsets", "forward adds", "effect", "tile", lambda op: _access(op, 3)),
    # Memory by a root's own coordinates. Masks hold the checks' results, and where one is false a read gives zero.
    # `read` and `write` move a run of elements that lie `step` apart along `axis`.
    Operation("read", "mask *coordinates", "root axis step", "reads", "tile"),
    Operation("write", "mask *coordinates_and_values", "root axis step", "effect", "tile"),
    Operation("atomic", "mask value expected *coordinates", "root operation order", "effect", "tile", _fit_result),
    Operation("allocate", "", "root", "effect"),
    # Groups of `size` threads. The proof of uniformity raises `present` to the widest group that arrives together.
    # With `ragged`, the last group may lack members.
    Operation("thread_rank", "", level="tile"),
    Operation("sync", "", "size present ragged name", "effect"),
    Operation("vote", "flag", "size present ragged name", "effect"),
    Operation("match", "value", "size present ragged name", "effect"),
    Operation("shuffle", "value source", "size present ragged name mode", "effect"),
    Operation("agree", "value", "size present ragged name", "effect", "tile"),
    Operation("asm", "*operands", "text simulate", "effect"),
    # Faults. `check` gives whether 0 <= index < limit, and reports where it is active and that is false.
    # `shown` are the bits of the run-time values in an assert's message.
    Operation("check", "index limit active", "site", "effect", "tile", _fit_result),
    Operation("require", "condition first second *shown", "site", "effect", "tile"),
    Operation("faulted", "", "voters", "reads", "tile"),
    Operation("print", "*values", "message", "effect", "tile"),
    # Threads. A value of shape (n,) is n registers, and a scalar operand stands for all of them.
    Operation("hardware", "", "register", "reads", "thread"),
    Operation("pick", "value", "registers", level="thread"),
    Operation("join", "*values", level="thread"),
    Operation("variable", "initial", effect="reads", level="thread"),
    Operation("get", "variable", effect="reads", level="thread"),
    Operation("set", "variable value", effect="effect", level="thread"),
    Operation("known_uniform", "value", effect="reads", level="thread"),
    Operation("shuffle_xor", "value", "mask", "reads", "thread"),
    Operation("barrier", "", "threads", "effect", "thread"),
    Operation("barrier_any", "flag", "threads", "effect", "thread"),
    # Each address of these moves `width` consecutive registers.
    Operation("load_global", "offsets mask fill", "root width", "reads", "thread"),
    Operation("store_global", "offsets mask values", "root width adds", "effect", "thread"),
    Operation("load_shared", "addresses mask", "width", "reads", "thread"),
    Operation("store_shared", "addresses mask values", "width", "effect", "thread"),
    Operation("load_matrices", "addresses", "count transposed", "reads", "thread"),
    Operation("store_matrices", "addresses values", "count transposed", "effect", "thread"),
    Operation("load_local", "index mask", "root", "reads", "thread"),
    Operation("store_local", "index mask value", "root", "effect", "thread"),
    # Places are offsets in a tensor, or addresses in shared memory.
    Operation("update", "places mask values expected", "root operation order", "effect", "thread"),
    Operation("take_turn", "last", effect="effect", level="thread"),
    Operation("launch_faulted", "", effect="reads", level="thread"),
    Operation("report", "failed block first second *shown", "site", "effect", "thread"),
    Operation("record", "mask block sequence positions values", "message", "effect", "thread"),
    # Tensor cores and the copy engine.
    Operation("mma", "left right addend", "fragments", "reads", "thread"),
    Operation("wgmma", "addend left right", "product", "effect", "thread"),
    Operation("wgmma_wait", "*values", "pending", "effect", "thread"),
    Operation("proxy_fence", "", effect="effect", level="thread"),
    Operation("set_registers", "", "count grow", "effect", "thread"),
    Operation("mbarrier_init", "address", "count", "effect", "thread"),
    Operation("mbarrier_expect", "address", "bytes", "effect", "thread"),
    Operation("mbarrier_arrive", "address mask", effect="effect", level="thread"),
    Operation("mbarrier_arrive_in", "address mask block", effect="effect", level="thread"),
    Operation("mbarrier_wait", "address parity", effect="effect", level="thread"),
    # `receivers` is a mask of the cluster's blocks, or the constant 0 for this block alone.
    Operation("tma_load", "address barrier receivers *coordinates", "map", "effect", "thread"),
    Operation("tma_store", "address mask *coordinates", "map", "effect", "thread"),
    Operation("tma_store_wait", "mask", "pending", "effect", "thread"),
    Operation("cluster_barrier", "", effect="effect", level="thread"),
    Operation("await_earlier_launch", "", effect="effect", level="thread"),
    # A warpgroup waits until the other has given it the baton.
    Operation("baton_take", "warpgroup", effect="effect", level="thread"),
    Operation("baton_give", "warpgroup", effect="effect", level="thread"),
]  # fmt: skip
_ROWS += [Operation(row.name, " ".join("abc"[: row.arity]), rule=_elementwise) for row in ELEMENTWISE.values()]

OPERATIONS = {row.name: row for row in _ROWS}
GROUP_OPERATIONS = frozenset({"sync", "vote", "match", "shuffle", "agree"})

# Operations whose result at each position depends on their operands at that position alone.
POINTWISE = frozenset({*ELEMENTWISE, "cast", "bitcast"})
