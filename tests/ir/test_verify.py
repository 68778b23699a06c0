import copy
import importlib
import pkgutil

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.core import OPERATIONS, Label, Level, Op, Region, Value
from tilewright.ir.ops import control, engines, faults, groups, memory, threads, tiles, values
from tilewright.ir.printer import format_program
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument, Array, Root
from tilewright.ir.verify import verify


def leak_from_a_branch(builder, n):
    inner = []
    builder.branch(builder.lt(n, 1), lambda: inner.append(builder.add(n, 2)))
    builder.add(inner[0], n)


def branch_without_exit(builder, n):
    builder.insert(control.If(builder.lt(n, 1), Region(), Region(), Label()))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (leak_from_a_branch, "outside the branch"),
        (branch_without_exit, "no exit"),
        (lambda builder, n: builder.add(n, builder.const(2, tw.int32)), "ill typed"),
        (lambda builder, n: builder.exit(Label()), "does not enclose"),
        (lambda builder, n: builder.count(n, n, [n], lambda i, total: []), "wrong types"),
        (lambda builder, n: builder.insert(threads.Barrier(32)), "does not belong"),
    ],
)
def test_a_malformed_program_is_refused(build, words):
    program = Program("broken", {}, 1)
    builder = Builder(program.body)
    n = builder.argument(Argument("scalar", "n"))
    verify(program, Level.TILE)
    build(builder, n)
    with pytest.raises(tw.CompileError, match=words):
        verify(program, Level.TILE)


def test_a_program_prints_as_text():
    program = Program("sum", {}, 1)
    builder = Builder(program.body)
    builder.count(builder.const(0), builder.const(4), [builder.const(0)], lambda i, total: [builder.add(total, i)])
    assert format_program(program).splitlines()[1:] == [
        "  %0: int32 = for ^0 0, 4, (0), step=1 with (%1: int32, %2: int32):",
        "    %3: int32 = add %2, %1",
        "    exit ^0 %3",
    ]


def test_every_operation_has_a_type_rule():
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    assert {"dot", "wgmma", "shuffle"} <= OPERATIONS.keys()
    assert [kind for kind, cls in OPERATIONS.items() if cls.is_well_typed is Op.is_well_typed] == []


def of(dtype):
    return lambda *shape: Value(dtype, shape)


flag = of(tw.bool)
i32, i64, u32, u64 = map(of, (tw.int32, tw.int64, tw.uint32, tw.uint64))
f16, f32 = map(of, (tw.float16, tw.float32))


def giving(op, *results):
    for result in results:
        op.add_result(*result.type)
    return op


MATRIX = Root("x", tw.float32, tw.float32, (False, False))
LOCAL = Root("a", tw.float32, tw.float32, (False,), array=Array("local", (4,), None))
VIEW = giving(memory.View(flag(), [i64(), i64()], [i64(), i64()], MATRIX, (0, 1), (1, 1), False), f32())
VARIABLE = giving(threads.Variable(i32()), i32())
WARP = {"size": 32, "present": 32, "ragged": False, "name": "`warp`"}
SWIZZLED = engines.SharedOperand(False, 128, 1024)
PRODUCT = engines.WgmmaGroup(tw.float16, 8, SWIZZLED, SWIZZLED, (engines.WgmmaStep(0, 0, 0),), False)

# Each well-typed operation, with values for its fields or its results of which any one makes it ill typed.
CASES = [
    (giving(values.Const(np.array(1, np.int32)), i32()), {"value": np.array(1.0), "results": [i32(2)]}),
    (giving(values.LaunchArgument(Argument("scalar", "n")), i64()), {"results": [i64(2)]}),
    (giving(values.Apply("add", [f32(4), f32()]), f32(4)),
     {"inputs": [f32(4), i32()], "kind": "xor", "results": [f32(8)]}),
    (giving(values.Apply("lt", [i32(), i32()]), flag()), {"inputs": [i32()], "kind": "less", "results": [i32()]}),
    (giving(values.Apply("where", [flag(), f16(), f16()]), f16()), {"inputs": [f16(), f16(), f16()]}),
    (giving(values.Cast(i32(4)), f32(4)), {"source": i32(8), "results": [Value(tw.complex64, (4,))]}),
    (giving(values.Bitcast(i32()), f32()), {"source": i64()}),
    (giving(values.Asm([i32(4)], "", None), i32(4)), {"inputs": [i32(2)]}),
    (control.If(flag(), Region(), Region(), Label()), {"condition": flag(4), "then": Region([i32()])}),
    (giving(control.For(i32(), i32(), [f32(4)], Region([i32(), f32(4)]), Label(), 1), f32(4)),
     {"stop": i64(), "initial": [f32()], "step": 0, "results": []}),
    (control.Loop([i32()], Region([i32()]), Label()), {"initial": [], "results": [i32()]}),
    (control.Scope(Region(), Label()), {"body": Region([i32()])}),
    (control.Exit([i32()], Label()), {"results": [i32()]}),
    (giving(tiles.Stepped(i64(), i64(), i64(), i64()), i64()), {"step": f32(), "results": [i32()]}),
    (giving(tiles.BlockIndex(0), i64()), {"axis": -1, "results": [i32()]}),
    (giving(tiles.Arange(), i64(8)), {"results": [f32(8)]}),
    (giving(tiles.Broadcast(f32(1, 4)), f32(2, 4)), {"source": f32(4), "results": [f32(2, 8)]}),
    (giving(tiles.Reshape(f32(8)), f32(2, 4)), {"source": f32(4), "results": [i32(2, 4)]}),
    (giving(tiles.Permute(f32(4, 4), (1, 0)), f32(4, 4)), {"order": (0, 0), "source": f32(2, 4)}),
    (giving(tiles.Slice(f32(8), (1,), (2,)), f32(4)), {"starts": (2,), "steps": (-1,), "source": f32(8, 8)}),
    (giving(tiles.Reduce([f32(2, 4)], Region([f32(), f32()]), Label(), (1,), True), f32(2, 1)),
     {"axes": (1, 2), "combine": Region([f32()]), "results": [f32(2)]}),
    (giving(tiles.Scan([f32(4)], Region([f32(), f32()]), Label(), 0), f32(4)), {"axis": 1, "tiles": [i32(4)]}),
    (giving(tiles.Dot(f16(2, 4), f16(4, 8), f32(2, 8)), f32(2, 8)),
     {"left": f16(4), "right": f16(8, 8), "accumulator": f32(8, 2), "results": [f16(2, 8)]}),
    (VIEW, {"starts": [i64()], "axes": (0, 2), "extents": [i32(), i32()], "enabled": i32()}),
    (giving(memory.Load(VIEW.result, f32(), [i64(), i64()], True), f32(2, 4)),
     {"view": f32(), "fill": i32(), "offsets": [i64(2), i64()], "results": [f32(4)]}),
    (memory.Store(VIEW.result, f32(2, 4), flag(), [i64(), i64()], True, False),
     {"tile": f16(2, 4), "mask": flag(4, 2), "offsets": [i64()]}),
    (giving(memory.Gather(VIEW.result, flag(4), f32(), [i64(4), i64()]), f32(4)),
     {"indices": [i64(8), i64()], "fill": f32(4), "results": [i32(4)]}),
    (giving(memory.Read(flag(), [i64(), i64()], MATRIX, 1, 1), f32(), f32()),
     {"axis": None, "coordinates": [i64()], "results": [i32()]}),
    (memory.Write(flag(), [i64(), i64()], [f32()], MATRIX, None, 1), {"axis": 2, "values": [f32(2)], "mask": i32()}),
    (giving(memory.Atomic(flag(), f32(4), f32(), [i64(4), i64()], MATRIX, "add", "relaxed"), f32(4)),
     {"value": i32(4), "expected": i32(), "coordinates": [i64(2), i64()]}),
    (memory.Allocate(LOCAL), {"root": MATRIX}),
    (giving(faults.Check(i64(4), i64(), flag(), 0), flag(4)), {"index": f32(4), "limit": i32(), "active": flag(2)}),
    (faults.Require(flag(), i64(), i64(), [], 0), {"condition": flag(4), "shown": [f32()]}),
    (giving(faults.Faulted(32), flag()), {"results": [i32()]}),
    (faults.Print([f32(4)], 0), {"message": -1}),
    (giving(groups.ThreadRank(), i32()), {"results": [i64()]}),
    (groups.Sync(**WARP), {"size": 24}),
    (giving(groups.Vote(flag(), **WARP), u32()), {"flag": i32(), "results": [flag()]}),
    (giving(groups.Match(u32(), **WARP), u32()), {"value": f32()}),
    (giving(groups.Shuffle(f32(), i32(), **WARP, mode="up"), f32()), {"mode": "left", "source": f32(), "value": i32()}),
    (groups.Agree(i64(), **WARP), {"value": i64(4)}),
    (giving(threads.Pick(f32(4), (3, 0)), f32(2)), {"registers": (4, 0), "results": [f32(4)]}),
    (giving(threads.Join([f32(2), f32()]), f32(3)), {"parts": [f32(2), i32()], "results": [f32(4)]}),
    (VARIABLE, {"initial": i64()}),
    (giving(threads.Get(VARIABLE.result), i32()), {"variable": i32()}),
    (threads.Set(VARIABLE.result, i32()), {"value": i64()}),
    (giving(threads.ShuffleXor(f32(2), 16), f32(2)), {"mask": 32, "value": f32()}),
    (threads.Barrier(128), {"threads": 0}),
    (giving(threads.LoadGlobal(i64(2), flag(2), f32(), MATRIX, 4), f32(8)), {"offsets": i32(2), "width": 2}),
    (threads.StoreGlobal(i64(2), flag(), f32(8), MATRIX, 4, False), {"values": f16(8), "mask": flag(8)}),
    (giving(threads.LoadShared(i32(2), flag(), 4), f32(8)), {"addresses": i64(2), "width": 1}),
    (threads.StoreShared(i32(), flag(), f32(4), 4), {"values": f32(2)}),
    (giving(threads.LoadMatrices(i32(), 4, False), f16(8)), {"count": 2, "addresses": i64()}),
    (threads.StoreMatrices(i32(), f16(4), 2, False), {"values": f16(8)}),
    (giving(threads.LoadLocal(i32(), flag(), LOCAL), f32()), {"index": f32(), "results": [i32()]}),
    (threads.Report(flag(), i64(), [i64(), i64()], 0), {"numbers": [i64()]}),
    (threads.Record(flag(), i64(), i32(), i32(2), u64(2), 0), {"bits": u32(2)}),
    (giving(engines.Mma(f16(8), f16(4), f32(4), ((0, 0),), (16, 8, 16)), f32(4)), {"right": f32(4), "fragments": ()}),
    (giving(engines.Wgmma(f32(4), i32(), i32(), PRODUCT), f32(4)),
     {"left": f16(8), "right": i64(), "results": [f32(8)]}),
    (giving(engines.WgmmaWait([f32(4)], 0), f32(4)), {"pending": -1, "values": []}),
    (engines.ProxyFence(), {"results": [i32()]}),
    (engines.SetRegisters(232, True), {"count": 100}),
    (engines.MbarrierInit(i32(), 1), {"count": 0, "address": i64()}),
    (engines.MbarrierWait(i32(), i32()), {"parity": flag()}),
    (engines.TmaLoad(i32(), i32(), i32(), [i32(), i32()], 0), {"coordinates": [i64(), i64()]}),
    (engines.TmaStore(i32(), flag(), [i32()], 0), {"coordinates": [], "mask": i32()}),
]  # fmt: skip


@pytest.mark.parametrize(("op", "mistakes"), CASES, ids=[op.kind for op, _ in CASES])
def test_a_type_rule_refuses_each_mistake(op, mistakes):
    assert op.is_well_typed()
    for field, wrong in mistakes.items():
        broken = copy.copy(op)
        assert hasattr(broken, field)
        setattr(broken, field, wrong)
        assert not broken.is_well_typed(), field
