"""Prints the operations that are PTX instructions: memory, shuffles, tensor cores and the copy engine."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.cuda.threads import SCOPES, add_suffix
from tilewright.cuda.writer import Writer, c_type, register_list, word_type
from tilewright.dtypes import DType, bfloat16, float16, int8, tfloat32, uint8
from tilewright.ir.core import Op
from tilewright.ir.program import Argument, Root
from tilewright.ir.threads import SharedOperand, Wgmma

_PTX_TYPES = {float16: "f16", bfloat16: "bf16", tfloat32: "tf32", int8: "s8", uint8: "u8"}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


class Instructions:
    """A method `on_x` prints an `x`, and gives its result's elements."""

    def __init__(self, out: Writer, argument: Callable[[Argument], str]) -> None:
        self.out, self.argument = out, argument
        self.helpers: dict[str, str] = {}

    def _shared(self, op: Op, operand: int = 0) -> list[str]:
        return [f'"r"(shared + {address})' for address in self.out.elements[op.args[operand]]]

    def _global(self, op: Op) -> list[str]:
        root = op.attrs["root"]
        base = self.argument(Argument("pointer", root.name))
        return [f'"l"({base} + (u64){offset} * {root.dtype.size})' for offset in self.out.elements[op.args[0]]]

    def _load(
        self, op: Op, space: str, addresses: list[str], masks: list[str], fill: str, *, ordered: bool
    ) -> list[str]:
        out, dtype, width = self.out, op.result.dtype, op.attrs["width"]
        suffix, letter, count = _transfer(dtype, width)
        initial, elements = out.pack([fill] * width, dtype), []
        for address, mask in zip(addresses, masks, strict=True):
            words = [out.declare(c_type(word_type(dtype)), "" if mask == "true" else word) for word in initial]
            outputs = [f'"{"=" if mask == "true" else "+"}{letter}"({word})' for word in words]
            out.asm(
                f"ld.{space}{suffix} {register_list(0, count)}, [%{count}];", outputs, [address], mask, memory=ordered
            )
            elements += out.unpack(words, dtype, width)
        return elements

    def _store(self, op: Op, space: str, addresses: list[str]) -> None:
        out, values, width = self.out, op.args[2], op.attrs["width"]
        suffix, letter, count = _transfer(values.dtype, width)
        name = f"st.{space}{suffix}"
        if op.attrs.get("adds"):
            name = (
                f"red.{space}.{add_suffix(values.dtype)}{'x2' * (values.dtype.size == 2)}{f'.v{count}' * (count > 1)}"
            )
        elements = out.spread(values, len(addresses) * width)
        for i, (address, mask) in enumerate(zip(addresses, out.spread(op.args[1], len(addresses)), strict=True)):
            words = [f'"{letter}"({word})' for word in out.pack(elements[i * width : (i + 1) * width], values.dtype)]
            out.asm(f"{name} [%0], {register_list(1, count) if count > 1 else '%1'};", (), [address, *words], mask)

    def on_load_global(self, op: Op) -> list[str]:
        addresses, root = self._global(op), op.attrs["root"]
        masks, (fill,) = self.out.spread(op.args[1], len(addresses)), self.out.elements[op.args[2]]
        return self._load(
            op, _space(root) if root.writable else "global.nc", addresses, masks, fill, ordered=root.writable
        )

    def on_store_global(self, op: Op) -> None:
        self._store(op, _space(op.attrs["root"]), self._global(op))

    def on_load_shared(self, op: Op) -> list[str]:
        return self._load(
            op, "shared", self._shared(op), self.out.spread(op.args[1], op.args[0].size), "0", ordered=True
        )

    def on_store_shared(self, op: Op) -> None:
        self._store(op, "shared", self._shared(op))

    def on_load_matrices(self, op: Op) -> list[str]:
        out, count, words = self.out, op.attrs["count"], []
        name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * op.attrs['transposed']}.shared.b16"
        for address in self._shared(op):
            words += [out.declare("u32") for _ in range(count)]
            out.asm(f"{name} {register_list(0, count)}, [%{count}];", [f'"=r"({w})' for w in words[-count:]], [address])
        return out.unpack(words, op.result.dtype, op.result.size)

    def on_shuffle_xor(self, op: Op) -> list[str]:
        out, dtype, elements = self.out, op.result.dtype, self.out.elements[op.args[0]]
        distinct, kind = list(dict.fromkeys(elements)), c_type(word_type(dtype))
        words = [out.declare(kind, f"__shfl_xor_sync(~0u, {w}, {op.attrs['mask']})") for w in out.pack(distinct, dtype)]
        moved = dict(zip(distinct, out.unpack(words, dtype, len(distinct)), strict=False))
        return [moved[element] for element in elements]

    def on_mma(self, op: Op) -> list[str]:
        out, dtype, total = self.out, op.args[0].dtype, op.result.dtype
        left, right = (out.pack(out.elements[arg], dtype) for arg in op.args[:2])
        letter, sums = _accumulator(total)
        name = (
            f"mma.sync.aligned.m16n8k{32 // dtype.size}.row.col.{sums}.{_PTX_TYPES[dtype]}.{_PTX_TYPES[dtype]}.{sums}"
        )
        text = f"{name} {register_list(0, 4)}, {register_list(4, 4)}, {register_list(8, 2)}, {register_list(0, 4)};"
        results = [out.declare(c_type(total), element) for element in out.elements[op.args[2]]]
        for i, (a, b) in enumerate(op.attrs["fragments"]):
            inputs = [f'"r"({word})' for word in (*left[4 * a : 4 * a + 4], *right[2 * b : 2 * b + 2])]
            out.asm(text, [f'"+{letter}"({result})' for result in results[4 * i : 4 * i + 4]], inputs, memory=False)
        return results

    def on_wgmma(self, op: Op) -> list[str]:
        out, product, total = self.out, op.attrs["product"], op.result
        function, sums = self._wgmma_function(product, total.dtype), out.name()
        out.line(f"{c_type(total.dtype)} {sums}[] = {{{', '.join(out.elements[op.args[0]])}}};")
        right = self._descriptor(out.elements[op.args[2]][0], product.right)
        if product.left is None:
            words = [out.declare("u32", word) for word in out.pack(out.elements[op.args[1]], product.dtype)]
            self._pin(words, "r")
            lefts = [", ".join(words[step.left * product.dtype.size // 4 :][:4]) for step in product.steps]
        else:
            left = self._descriptor(out.elements[op.args[1]][0], product.left)
            lefts = [f"{left} + {step.left >> 4}" for step in product.steps]
        results = [f"{sums}[{i}]" for i in range(total.size)]
        self._pin(results, _accumulator(total.dtype)[0])
        out.asm("wgmma.fence.sync.aligned;")
        for step, a in zip(product.steps, lefts, strict=True):
            out.line(f"{function}({sums} + {step.accumulator}, {a}, {right} + {step.right >> 4});")
        out.asm("wgmma.commit_group.sync.aligned;")
        return results

    def on_wgmma_wait(self, op: Op) -> None:
        self.out.asm(f"wgmma.wait_group.sync.aligned {op.attrs['pending']};")
        for arg, result in zip(op.args, op.results, strict=True):
            self.out.elements[result] = [self.out.declare(c_type(arg.dtype), x) for x in self.out.elements[arg]]
            self._pin(self.out.elements[result], _accumulator(arg.dtype)[0])

    def _pin(self, names: list[str], letter: str) -> None:
        """Stop the C++ compiler from moving uses of these registers across an asynchronous product."""
        self.out.asm("", [f'"+{letter}"({name})' for name in names])

    def _descriptor(self, address: str, operand: SharedOperand) -> str:
        leading = operand.box_stride if operand.transposed else 16
        rest = (leading >> 4 & 0x3FFF) << 16 | 8 * operand.swizzle >> 4 << 32 | _SWIZZLE_MODES[operand.swizzle] << 62
        return self.out.define("u64", f"matrix_descriptor(shared + {address}, {rest:#x}ull)")

    def _wgmma_function(self, product: Wgmma, total: DType) -> str:
        count, (letter, sums), kind = product.columns // 2, _accumulator(total), _PTX_TYPES[product.dtype]
        if product.left is None:
            params, left, inputs = (
                "u32 a0, u32 a1, u32 a2, u32 a3",
                register_list(count, 4),
                ['"r"(a0), "r"(a1), "r"(a2), "r"(a3)'],
            )
        else:
            params, left, inputs = "u64 a", f"%{count}", ['"l"(a)']
        options = ["1", "1"] if product.dtype.is_float else []
        if product.dtype.size == 2:
            options += [f"{operand.transposed:d}" for operand in (product.left, product.right) if operand]
        right = f"%{count + (1 if product.left else 4)}"
        name = f"wgmma.mma_async.sync.aligned.m64n{product.columns}k{32 // product.dtype.size}.{sums}.{kind}.{kind}"
        text = f"{name} {', '.join([register_list(0, count), left, right, 'p', *options])};"
        outputs = ", ".join(f'"+{letter}"(d[{i}])' for i in range(count))
        body = f'asm volatile("{{.reg .pred p; setp.eq.b32 p, 0, 0; {text}}}" : {outputs} : {inputs[0]}, "l"(b));'
        definition = f"({c_type(total)}* d, {params}, u64 b) {{ {body} }}"
        return self.helpers.setdefault(definition, f"wgmma{len(self.helpers)}")

    def on_proxy_fence(self, op: Op) -> None:
        self.out.asm("fence.proxy.async.shared::cta;")

    def on_set_registers(self, op: Op) -> None:
        self.out.asm(f"setmaxnreg.{'inc' if op.attrs['grow'] else 'dec'}.sync.aligned.u32 {op.attrs['count']};")

    def on_mbarrier_init(self, op: Op) -> None:
        self.out.asm(f"mbarrier.init.shared::cta.b64 [%0], {op.attrs['count']};", (), self._shared(op))

    def on_mbarrier_expect(self, op: Op) -> None:
        self.out.asm(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {op.attrs['bytes']};", (), self._shared(op))

    def on_mbarrier_arrive(self, op: Op) -> None:
        self.out.asm("mbarrier.arrive.shared::cta.b64 _, [%0];", (), self._shared(op), self.out.elements[op.args[1]][0])

    def on_mbarrier_wait(self, op: Op) -> None:
        text = "{.reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra WAIT;}"
        self.out.asm(text, (), [*self._shared(op), f'"r"({self.out.elements[op.args[1]][0]})'])

    def on_tma_load(self, op: Op) -> None:
        coordinates = [f'"r"({self.out.elements[arg][0]})' for arg in op.args[2:]]
        name = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        descriptor = f'"l"(&{self.argument(Argument("map", axis=op.attrs["map"]))})'
        inputs = [*self._shared(op), descriptor, *self._shared(op, 1), *coordinates]
        self.out.asm(f"{name} [%0], [%1, {register_list(3, len(coordinates))}], [%2];", (), inputs)


def _space(root: Root) -> str:
    return f"relaxed.{SCOPES[root.scope]}.global" if root.scope else "global"


def _transfer(dtype: DType, width: int) -> tuple[str, str, int]:
    """For an access of `width` elements: the instruction's suffix, the registers' constraint, and their count."""
    nbytes, word = dtype.size * width, word_type(dtype)
    count = max(nbytes // word.size, 1)
    suffix = f".u{8 * nbytes}" if count == 1 else f".v{count}.u{word.bits}"
    return suffix, "l" if word.size == 8 else "r", count


def _accumulator(dtype: DType) -> tuple[str, str]:
    return ("f", "f32") if dtype.is_float else ("r", "s32")
