"""Evaluates a kernel's expressions."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import CompileError
from tilewright.frontend import calls, constants, copies, library, pitfalls, structs
from tilewright.frontend.constants import MISSING, admit, admit_keywords
from tilewright.frontend.control import Control
from tilewright.frontend.frames import Closure, Frame, assigned_names
from tilewright.frontend.guards import is_kernel_value, users_method
from tilewright.frontend.merging import Variables
from tilewright.frontend.source import FunctionNode, locate
from tilewright.language import checks, composite, conversions, operands, printing, trace, tuples
from tilewright.language.tile import Composite, Tile
from tilewright.language.trace import KernelObject

WriteBack = Callable[[Any], None]
OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.BitXor: operator.xor, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip
_UNARY: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}
_CALLING_A_METHOD = (abs, len, *_UNARY.values())
_UNSUPPORTED = {
    "Try": "`try`", "TryStar": "`try`", "With": "`with`", "Global": "`global`",
    "Nonlocal": "`nonlocal`", "Import": "`import`", "ImportFrom": "`import`", "ClassDef": "a class definition",
    "Delete": "`del`", "Match": "`match`", "Yield": "`yield`", "YieldFrom": "`yield`", "Await": "`await`",
    "Set": "a set", "SetComp": "a set", "DictComp": "a dict comprehension", "AsyncFunctionDef": "`async`",
}  # fmt: skip
_ADVICE = {"Match": "Use `if` and `elif`.", "Nonlocal": "Return the new value instead."}
_ONLY_FUNCTIONS = ("sort", "argsort", "take_along_axis")
_PLAIN = (DType, tuple, str, int, float, complex, bool, dict, range)  # whose attributes follow from their value
_REFLECTED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


class Expressions(Control):
    """Has a method for each class of syntax node that a kernel may hold, under that class's name."""

    def visit(self, node: ast.AST, action: Callable[[], Any] | None = None) -> Any:
        """Compile one node, or run `action` in its place. Whatever goes wrong becomes an error that points at it."""
        self.compilation.step()
        outer = self.builder.location
        self.builder.location = here = locate(node, self.frame.source, self.frame.caller)
        kind = type(node).__name__
        try:
            if not hasattr(self, kind):
                advice = _ADVICE.get(kind, "Move it out of the kernel.")
                raise CompileError(f"a kernel cannot hold {_UNSUPPORTED.get(kind, kind)}", advice)
            return action() if action else getattr(self, kind)(node)
        except CompileError as error:
            error.location = error.location or here
            raise
        except (checks.CertainFaultError, RecursionError):
            raise
        except Exception as error:
            raise CompileError(str(error) or type(error).__name__, location=here) from None
        finally:
            self.builder.location = outer

    def inline(self, closure: Closure, variables: Variables, write_back: WriteBack | None) -> Any:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def call(self, function: Any, /, *args: Any, **options: Any) -> Any:
        return self.invoke(function, args, options)

    def invoke(
        self, function: Any, args: tuple[Any, ...], options: Variables, write_back: WriteBack | None = None
    ) -> Any:
        """Compile a call. If it is of a struct's method that assigns to `self`, `write_back` gets the new value."""
        if method := structs.method(function, "__call__"):
            function, args = method, (function, *args)
        function, args, options = calls.unwrap(function, args, options, self.compilation.surroundings)
        if (fusing := trace.current().fusing) and (found := fusing.call(function, args, options)) is not NotImplemented:
            return found
        if len(args) == 2 and any(function is each for each in OPERATORS.values()):
            return self.operate(function, *args)
        if len(args) == 1 and any(function is each for each in _CALLING_A_METHOD):
            function = structs.method(args[0], f"__{function.__name__}__") or function
        if function is getattr:
            return self._getattr(*args)
        if function is hasattr:
            return self.attribute(*args) is not MISSING
        target = calls.resolve(function, (*args, *options.values()), self.compilation.surroundings)
        if isinstance(target, Closure):
            return self.inline(target, calls.bind(target, args, options), write_back)
        try:
            return target(*args, **options)
        except TypeError as error:
            pitfalls.check_keywords(error)
            raise

    def operate(self, function: Any, *values: Any) -> Any:
        """Apply a unary or binary operator. With run-time operands, one that a user's class defines is inlined."""
        name = function.__name__.rstrip("_")
        choices = [(f"__{name}__", values), (f"__{_REFLECTED.get(name, 'r' + name)}__", values[::-1])]
        for special, args in choices:
            method = structs.method(args[0], special)
            if method and (result := self.call(method, *args)) is not NotImplemented:
                return result
        if function is operator.ne and any(structs.method(value, "__eq__") for value in values):
            equal = self.operate(operator.eq, *values)
            return equal == 0 if operands.shape_of(equal) else library.negate(equal)
        own = [(special, args) for special, args in choices if users_method(type(args[0]), special)]
        if own and library.is_symbolic(values):
            for special, args in own:
                if (result := self._inline_member(special, *args)) is not NotImplemented:
                    return result
        result = library.binary(function, *values) if len(values) == 2 else library.in_python(function, *values)
        if own:
            self.compilation.surroundings.repeat(functools.partial(function, *values), result, values)
        return result

    def _inline_member(self, name: str, holder: Any, *args: Any) -> Any:
        """Inline a method or a property of the user's. Return NotImplemented if only Python can run it."""
        member = self.compilation.surroundings.attribute(type(holder), name)
        checkpoint = self.compilation.checkpoint()
        try:
            return self.call(member.fget if isinstance(member, property) else member, holder, *args)
        except CompileError:
            self.compilation.roll_back(checkpoint)
            return NotImplemented

    def closure(self, node: FunctionNode) -> Closure:
        keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        keyword_defaults = {arg.arg: self.visit(default) for arg, default in keywords if default is not None}
        source = self.frame.source._replace(node=node)
        return Closure(source, self.frame.function, self._items(node.args.defaults), keyword_defaults, self.frame)

    @staticmethod
    def item_method(container: Any, key: Any, name: str) -> Any:
        """Get a struct's `__getitem__` or `__setitem__`. As with vectors, slices select from a tile of structs."""
        return structs.method(container, name) if operands.is_number(key) or not operands.shape_of(container) else None

    def subscript(self, container: Any, key: Any) -> Any:
        if method := self.item_method(container, key, "__getitem__"):
            return self.call(method, container, key)
        if fusing := trace.current().fusing:
            fusing.subscript(container, key)
        names_component = isinstance(container, Composite) and container._is_sequence and operands.is_number(key)
        if isinstance(container, tuple | Tile) and not names_component:
            self.compilation.counters.prefer_unrolling(key)
        if isinstance(container, tuple) and isinstance(operands.known(key), Tile):
            return tuples.item(library.in_python(tuple, container), key)
        is_container = isinstance(container, Tile | KernelObject | tuple | dict | str | range)
        if not is_container or not hasattr(container, "__getitem__"):
            raise CompileError(f"a kernel cannot index {operands.name_of(container)}")
        if isinstance(container, dict):
            constants.note_comparison(key, [*container])
        inspected = (container, *constants.contents(key))
        return admit(library.in_python(operator.getitem, container, key, inspected=inspected), "this item")

    def Constant(self, node: ast.Constant) -> Any:
        return node.value

    def Name(self, node: ast.Name) -> Any:
        return self.frame.look_up(node.id, self.compilation.surroundings)

    def attribute(self, holder: Any, name: str) -> Any:
        """Read `holder.name`, or return MISSING."""
        if isinstance(holder, np.void) or (isinstance(holder, np.generic) and hasattr(Tile, name)):
            holder = conversions.to_tile(holder)
        if isinstance(holder, Composite) and (field := composite.member(holder, name)) is not None:
            return field
        if (found := self._member_of_struct(holder, name)) is not MISSING:
            return found
        if fusing := trace.current().fusing:
            fusing.attribute(holder, name)
        if isinstance(holder, int | float | complex) and name == "astype":
            return functools.partial(conversions.astype, holder)
        if isinstance(holder, Tile | KernelObject | Closure | printing.Text | library.Span):
            public = not name.startswith("_") and isinstance(holder, Tile | KernelObject)
            return getattr(holder, name) if public and hasattr(type(holder), name) else MISSING
        if type(holder) in _PLAIN or (isinstance(holder, tuple) and name in getattr(holder, "_fields", ())):
            return getattr(holder, name, MISSING)
        if isinstance(holder, tuple) and any(map(is_kernel_value, constants.contents(holder))):
            return self._member_of_class(holder, name)
        if name.startswith("__"):
            constants.key_by_identity(holder)
        return self.compilation.surroundings.attribute(holder, name)

    def _member_of_struct(self, holder: Any, name: str) -> Any:
        """Bind a method, or compute a property, of a struct or of its type. Return MISSING if there is none."""
        is_value = structs.is_struct(holder)
        if not is_value and (not isinstance(holder, DType) or hasattr(DType, name)):
            return MISSING
        dtype = holder.dtype if is_value else holder
        member = structs.member(dtype, name)
        if isinstance(member, staticmethod):
            return member.__func__
        if isinstance(member, classmethod):
            return library.Partial(member.__func__, dtype)
        if is_value and isinstance(member, property):
            return self.call(member.fget, holder)
        return library.Partial(member, holder) if is_value and isinstance(member, FunctionType) else member

    def _member_of_class(self, holder: tuple[Any, ...], name: str) -> Any:
        """Read from a named tuple that holds run-time values. A guard cannot read it again, so it watches the class."""
        surroundings = self.compilation.surroundings
        if not isinstance(surroundings.attribute(type(holder), name), property):
            return getattr(holder, name, MISSING)
        if (value := self._inline_member(name, holder)) is NotImplemented:
            value = getattr(holder, name)
            surroundings.distrust()
        return value

    def _getattr(self, holder: Any, name: str, default: Any = MISSING) -> Any:
        if pitfalls.is_numba_s(holder, name):
            raise CompileError(f"a kernel cannot use Numba's `cuda.{name}`", pitfalls.in_place_of(holder, name))
        value = self.attribute(holder, name)
        if value is MISSING and default is MISSING:
            advice = pitfalls.in_place_of(holder, name)
            if isinstance(holder, tuple):
                advice = "In a kernel a list cannot change; build a new one."
            if isinstance(holder, Tile) and name in _ONLY_FUNCTIONS:
                advice = f"Use the function `tw.{name}`."
            shown = holder.__name__ if isinstance(holder, ModuleType) else operands.name_of(holder)
            raise CompileError(f"{shown} has no attribute `{name}`", advice)
        return default if value is MISSING else admit(value, name)

    def Attribute(self, node: ast.Attribute) -> Any:
        return self._getattr(self.visit(node.value), node.attr)

    def Subscript(self, node: ast.Subscript) -> Any:
        return self.subscript(self.visit(node.value), self.visit(node.slice))

    def Slice(self, node: ast.Slice) -> slice:
        return slice(*(None if part is None else self.visit(part) for part in (node.lower, node.upper, node.step)))

    def Tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return self._items(node.elts)

    List = Tuple

    def Dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result |= self._mapping(value) if key is None else {self.visit(key): self.visit(value)}
        return result

    def _mapping(self, node: ast.expr) -> dict[Any, Any]:
        """Evaluate `**node`."""
        return admit_keywords(library.in_python(dict, self.visit(node)))

    def BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def UnaryOp(self, node: ast.UnaryOp) -> Any:
        value = self.visit(node.operand)
        if isinstance(value, np.generic):
            value = conversions.to_tile(value)
        return library.negate(value) if isinstance(node.op, ast.Not) else self.operate(_UNARY[type(node.op)], value)

    def BoolOp(self, node: ast.BoolOp) -> Any:
        def rest(values: Sequence[ast.expr]) -> Any:
            first = self.visit(values[0])
            if len(values) == 1:
                return first
            if isinstance(node.op, ast.And):
                return self.choose(library.truth(first), lambda: rest(values[1:]), lambda: first)
            return self.choose(library.truth(first), lambda: first, lambda: rest(values[1:]))

        return rest(node.values)

    def Compare(self, node: ast.Compare) -> Any:
        def rest(left: Any, at: int) -> Any:
            right = self.visit(node.comparators[at])
            if isinstance(node.ops[at], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                self.check_bound(left, node.comparators[at])
                self.check_bound(right, node.comparators[at - 1] if at else node.left)
            result = self._compare(node.ops[at], left, right)
            if at + 1 == len(node.ops):
                return result
            if operands.shape_of(result):
                return result & rest(right, at + 1)
            return self.choose(library.truth(result), lambda: rest(right, at + 1), lambda: False)

        return rest(self.visit(node.left), 0)

    def check_bound(self, index: Any, bound: ast.expr) -> None:
        pitfalls.check_bound(index, bound, self.frame, self.builder.location)

    def IfExp(self, node: ast.IfExp) -> Any:
        condition = library.truth(self.visit(node.test))
        return self.choose(condition, lambda: self.visit(node.body), lambda: self.visit(node.orelse))

    def NamedExpr(self, node: ast.NamedExpr) -> Any:
        value = self.visit(node.value)
        self.assign(node.target, value)
        return value

    def Lambda(self, node: ast.Lambda) -> Closure:
        return self.closure(node)

    def JoinedStr(self, node: ast.JoinedStr) -> str | printing.Text:
        parts = [part for value in node.values for part in printing.text_of(self.visit(value))]
        strings = [part for part in parts if isinstance(part, str)]
        return "".join(strings) if len(strings) == len(parts) else printing.Text(tuple(parts))

    def FormattedValue(self, node: ast.FormattedValue) -> printing.Text:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return library.as_text(self.visit(node.value), spec, quoted=node.conversion == ord("r"))

    def ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
        names = frozenset(assigned_names(*(clause.target for clause in node.generators)))
        first = library.items_of(self.visit(node.generators[0].iter))
        frame = Frame(self.frame.source, self.frame.function, {}, names, self.frame, self.frame.caller)
        return tuple(type(self)(self.compilation, frame)._generate(node.elt, node.generators, first))

    GeneratorExp = ListComp

    def _generate(self, element: ast.expr, clauses: list[ast.comprehension], items: Sequence[Any]) -> Iterator[Any]:
        for item in items:
            self.assign(clauses[0].target, item)
            copies.note_items(self.frame, clauses[0].target)
            if not all(library.in_python(bool, self.visit(condition)) for condition in clauses[0].ifs):
                continue
            if len(clauses) == 1:
                yield self.visit(element)
            else:
                yield from self._generate(element, clauses[1:], library.items_of(self.visit(clauses[1].iter)))

    def _items(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += library.unpacked(self.visit(node.value))
            else:
                items.append(self.visit(node))
        return tuple(items)

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            constants.note_comparison(*(x for x in (left, right) if callable(x)))
            return left is right if isinstance(op, ast.Is) else left is not right
        if isinstance(op, ast.In | ast.NotIn):
            found = library.contains(left, right)
            return found if isinstance(op, ast.In) else library.negate(found)
        return self.operate(OPERATORS[type(op)], left, right)
