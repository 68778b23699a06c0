"""`@tw.kernel` and `@tw.thread_kernel`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, overload

from tilewright.errors import CompileError
from tilewright.frontend.guards import MISSING
from tilewright.frontend.source import remember_source
from tilewright.ir.threads import BLOCK
from tilewright.launch import codegen
from tilewright.launch.call import Call
from tilewright.launch.explain import explanation
from tilewright.launch.forms import Compiled, Form, Variant
from tilewright.launch.plan import Plan
from tilewright.launch.signature import Options, Parameter, adapted, parameters_of, table_of
from tilewright.lowering.target import Hints, Target
from tilewright.tensors import foreign, pytorch
from tilewright.tensors.geometry import as_shape, integers
from tilewright.tensors.tensor import Tensor

_MAX_PLANS, _MAX_FORMS, _MAX_OPTIONS = 1024, 256, 256


class _Definition:
    """What a kernel shares with its `using` versions."""

    def __init__(self, function: FunctionType, parameters: list[Parameter]) -> None:
        self.function, self.name = function, function.__name__
        self.parameters = parameters
        self.lock = threading.RLock()
        self.deciding: frozenset[str] = frozenset()
        self.versions: dict[Any, Kernel] = {}
        self.entry_maker = functools.cache(functools.partial(codegen.entry_maker, self.name, self.parameters))
        self._forms: dict[Any, Form] = {}

    def form_for(self, call: Call) -> Form:
        with self.lock:
            form = self._forms.get(call.key)
            if form is None or not form.is_current():
                form = remember(self._forms, call.key, Form(self.function, call), _MAX_FORMS)
                self.deciding |= form.deciding
        call.keep_scalars(form.deciding)
        return form

    @functools.cached_property
    def with_splits(self) -> _Definition:
        """The same kernel for outputs with splits, whose tables are further inputs."""
        tables = [Parameter(table_of(p.name), "in", None, MISSING, True) for p in self.parameters if p.kind == "out"]
        return _Definition(self.function, [*self.parameters, *tables])

    def refuse_call(self, problem: str) -> TypeError:
        listed = ", ".join(f"{parameter.name}: {parameter.shown}" for parameter in self.parameters)
        return TypeError(f"{self.name}({listed}) {problem}")


class Kernel:
    """A tile kernel or a thread kernel. Calling it launches one block for each piece of its outputs."""

    def __init__(self, definition: _Definition, options: Options) -> None:
        self._definition, self._options = definition, options
        self._make_entry()
        functools.update_wrapper(self, definition.function, updated=())

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **options: Any) -> None: ...

    else:
        # A method would cost a second Python frame in every launch.
        __call__ = property(operator.attrgetter("_entry"))

    def using(
        self,
        *,
        grid: Any = None,
        warps: int | None = None,
        stages: int | None = None,
        cluster: int | None = None,
        threads: Any = None,
    ) -> Kernel:
        """This kernel with launch options.

        `warps`, `stages` and `cluster` are a tile kernel's hints, which never change its meaning. `threads` is a thread
        kernel's.
        """
        own, versions = self._options, self._definition.versions
        if threads is not None and not own.threads:
            raise TypeError(f"`{self._definition.name}` is a tile kernel, so it has no `threads`; its hint is `warps`")
        options = Options(
            own.grid if grid is None else as_shape(grid),
            Hints(
                *(
                    _hint(x, name) or old
                    for x, name, old in zip((warps, stages, cluster), Hints._fields, own.hints, strict=True)
                )
            ),
            own.threads if threads is None else _block_shape(threads),
            own.ordered,
        )
        return versions.get(options) or remember(versions, options, Kernel(self._definition, options), _MAX_OPTIONS)

    def compile(self, *args: Any, target: str | None = None, **options: Any) -> Compiled:
        """Compile for these arguments without launching. The target is by default their GPU's, or else sm_90a."""
        return self._compile(args, options, target)[0]

    def explain(self, *args: Any, target: str | None = None, **options: Any) -> str:
        """What `compile` made of these arguments, as text: resources, checks, layouts and the pipeline."""
        return explanation(*self._compile(args, options, target))

    def __repr__(self) -> str:
        return f"<kernel {self._definition.name}>"

    def _compile(
        self, args: tuple[Any, ...], options: dict[str, Any], target: str | None
    ) -> tuple[Compiled, Variant, Call]:
        definition = self._definition
        try:
            given = inspect.signature(definition.function, follow_wrapped=False).bind(*args, **options).arguments
        except TypeError as error:
            raise definition.refuse_call(f"cannot take these arguments: {error}") from None
        kernel, values = self._unsplit(self._converted([given.get(p.name, p.default) for p in definition.parameters]))
        definition = kernel._definition
        call = Call(definition.name, definition.parameters, kernel._borrowed(values), self._options)
        chosen = Target.named(target if target is not None else getattr(call.device, "target", "sm_90a"))
        form = definition.form_for(call)
        verdict = form.bounds.judge(call.argument)
        variant = form.variant(verdict, call, chosen)
        binary = variant.binary
        return (
            Compiled(variant.source.text, binary.cubin, binary.spills, binary.log, form.checks(verdict)),
            variant,
            call,
        )

    def _make_entry(self) -> None:
        self._deciding = self._definition.deciding
        self._plans: dict[Any, Callable[..., Any]] = {}
        self._pytorch_plans: dict[Any, Callable[..., Any]] = {}
        self._entry, self._key_of = self._definition.entry_maker(self._deciding, False)(
            self._plans, self._launch_slowly
        )

    def _learn_pytorch_launch(self, values: list[Any], plan: Plan) -> None:
        """Give the next launch on PyTorch tensors like these a quick path of its own, which is then tried first."""
        definition = self._definition
        with definition.lock:
            if not self._pytorch_plans:
                native, names = self._entry, [parameter.name for parameter in definition.parameters]

                def otherwise(given: list[Any], extra: tuple[Any, ...], unknown: dict[str, Any]) -> None:
                    if extra or unknown:
                        self._launch_slowly(given, extra, unknown)
                    native(**dict(zip(names, given, strict=True)))

                self._entry, self._pytorch_key_of = definition.entry_maker(self._deciding, True)(
                    self._pytorch_plans, otherwise
                )
            remember(self._pytorch_plans, self._pytorch_key_of(*values), plan.runner(for_pytorch=True), _MAX_PLANS)

    def _launch_slowly(self, values: list[Any], extra: tuple[Any, ...], unknown: dict[str, Any]) -> None:
        """A launch that is the first of its kind, is wrong, or has other libraries' arrays."""
        definition = self._definition
        missing = [p.name for p, value in zip(definition.parameters, values, strict=True) if value is MISSING]
        if extra or unknown or missing:
            problems = [f"got {len(extra)} argument{'s' * (len(extra) > 1)} too many"] * bool(extra)
            problems += [f"has no parameter `{name}`" for name in unknown]
            raise definition.refuse_call(", and ".join([*problems, *(f"is missing `{name}`" for name in missing)]))
        if pytorch.TRACING.get():
            return
        values = self._converted(values)
        arrays = [value._array if isinstance(value, foreign.ForeignPartition) else value for value in values]
        with foreign.on_their_stream(arrays):
            kernel, passed = self._unsplit(values)
            plan = kernel._launch(kernel._borrowed(passed))
        tensors = [x for x, p in zip(arrays, definition.parameters, strict=True) if p.name in plan.call.geometries]
        written = [
            x for x, access in zip(tensors, plan.accesses, strict=False) if access.writes and pytorch.is_tensor(x)
        ]
        if written:
            pytorch.mark_written()(written)
        if kernel is self and tensors and all(map(pytorch.is_plain_on_gpu, tensors)):
            self._learn_pytorch_launch(values, plan)

    def _unsplit(self, values: list[Any]) -> tuple[Kernel, list[Any]]:
        """The kernel that serves these values, and what it takes for them."""
        definition = self._definition
        parts = {i: foreign.split_parts(values[i]) for i, p in enumerate(definition.parameters) if p.kind == "out"}
        found = {i: pair for i, pair in parts.items() if pair}
        if not found:
            return self, values
        if len(found) < len(parts):
            raise ValueError(f"one output of `{definition.name}` has splits, so all of them need splits")
        versions, options = definition.with_splits.versions, self._options
        kernel = versions.get(options) or remember(
            versions, options, Kernel(definition.with_splits, options), _MAX_OPTIONS
        )
        return kernel, [
            *(found[i][0] if i in found else x for i, x in enumerate(values)),
            *(table for _, table in found.values()),
        ]

    def _converted(self, values: list[Any]) -> list[Any]:
        pairs = zip(self._definition.parameters, values, strict=True)
        return [p.convert(x) if p.scalar else x if p.kind == "const" else adapted(x) for p, x in pairs]

    def _borrowed(self, values: list[Any]) -> list[Any]:
        """The values, with other libraries' arrays as tensors."""
        borrowed = []
        for parameter, value in zip(self._definition.parameters, values, strict=True):
            if isinstance(value, foreign.ForeignPartition):
                value = foreign.borrow(value._array).partition(value.shape)
            elif (
                parameter.kind in ("in", "out", "atomic") and not isinstance(value, Tensor) and foreign.is_array(value)
            ):
                value = foreign.borrow(value)
            borrowed.append(value)
        return borrowed

    def _launch(self, values: list[Any]) -> Plan:
        run: Any = None
        with self._definition.lock, contextlib.suppress(AttributeError):  # `Call` names an argument of the wrong kind
            run = self._plans.get(self._key_of(*values))
        if (run is None or run(*values)) and (run := self._runner(values))(*values):
            message = f"something that `{self._definition.name}` reads changes each time that it is read"
            raise CompileError(message, "Pass it as an argument.")
        return run.plan

    def _runner(self, values: list[Any], *, any_scalars: bool = False) -> Callable[..., Any]:
        """Plan a launch. The function that comes back runs it, or returns True if a constant has changed since.

        With `any_scalars` the plan assumes nothing about the scalars' values, and is the caller's to keep.
        """
        definition = self._definition
        with definition.lock:
            call = Call(definition.name, definition.parameters, values, self._options)
            form = definition.form_for(call)
            if self._deciding != definition.deciding:
                self._make_entry()
            if any_scalars:
                call.keep_scalars(set())
            run = Plan(form, call, definition.parameters).runner()
            return run if any_scalars else remember(self._plans, self._key_of(*values), run, _MAX_PLANS)


Decorator = Callable[[Callable[..., None]], Kernel]


@overload
def kernel(function: Callable[..., None], *, ordered: bool = False) -> Kernel: ...
@overload
def kernel(*, ordered: bool = False) -> Decorator: ...
def kernel(function: Any = MISSING, *, ordered: bool = False) -> Any:
    """Make a tile kernel of `function`, whose body describes one block.

    Annotate each parameter with `tw.In`, `tw.Out`, `tw.Atomic`, `tw.Const`, `int`, `float`, `bool` or an element type.
    With `ordered`, a block may wait for an atomic that a lower-numbered block sets.
    """
    make = _decorator("kernel", Options(ordered=bool(ordered)))
    return make if function is MISSING else make(function)


@overload
def thread_kernel(function: Callable[..., None], *, threads: Any, ordered: bool = False) -> Kernel: ...
@overload
def thread_kernel(*, threads: Any, ordered: bool = False) -> Decorator: ...
def thread_kernel(function: Any = MISSING, *, threads: Any = None, ordered: bool = False) -> Any:
    """Make a thread kernel of `function`, whose body describes one thread.

    `threads` is the size of a block, a number or a tuple, 1024 in all at most. The rest is as in `tw.kernel`.
    """
    if threads is None:
        raise TypeError("a thread kernel needs the size of its block, as in @tw.thread_kernel(threads=128)")
    make = _decorator("thread_kernel", Options(threads=_block_shape(threads), ordered=bool(ordered)))
    return make if function is MISSING else make(function)


def _decorator(name: str, options: Options) -> Decorator:
    scope = dict(sys._getframe(2).f_locals)

    def make(function: Callable[..., None]) -> Kernel:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@tw.{name} needs a plain Python function, not {type(function).__name__}")
        remember_source(function)
        return Kernel(_Definition(function, parameters_of(function, scope)), options)

    return make


def _block_shape(threads: Any) -> tuple[int, ...]:
    sizes = integers(threads, "`threads`")
    if not sizes or min(sizes) < 1 or math.prod(sizes) > BLOCK:
        raise ValueError(f"`threads` must be from 1 to {BLOCK}, or a tuple whose product is, not {threads!r}")
    return sizes


def _hint(value: Any, name: str) -> int | None:
    if value is not None and (isinstance(value, tuple | list) or integers(value, name)[0] < 1):
        raise ValueError(f"`{name}` must be a positive integer, not {value!r}")
    return value and operator.index(value)


def remember(cache: dict[Any, Any], key: Any, value: Any, limit: int) -> Any:
    if len(cache) >= limit:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
    return value
