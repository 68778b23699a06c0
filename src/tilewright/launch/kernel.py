"""The kernel object, and the paths that a launch takes from it to a plan."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilewright.compiler.driver import Variant
from tilewright.frontend.constants import MISSING
from tilewright.launch import pickling
from tilewright.launch.call import Call
from tilewright.launch.definition import Definition
from tilewright.launch.explain import explanation
from tilewright.launch.forms import Compiled, Form, compiled
from tilewright.launch.memo import remember
from tilewright.launch.options import Options, block_shape, with_hints
from tilewright.launch.plan import Plan
from tilewright.launch.targets import Destination, destination_of
from tilewright.tensors import foreign, pytorch
from tilewright.tensors.geometry import as_shape

_MAX_PLANS = 1024
_MAX_VERSIONS = 256


class Kernel:
    """A tile kernel or a thread kernel. Calling it launches one block for each piece of its outputs."""

    def __init__(self, definition: Definition, options: Options) -> None:
        self._definition = definition
        self._options = options
        self._make_entry()
        functools.update_wrapper(self, definition.function, updated=())

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **options: Any) -> None: ...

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
        split: int | None = None,
        threads: Any = None,
    ) -> Kernel:
        """Return this kernel with launch options.

        `warps`, `stages`, `cluster` and `split` are a tile kernel's hints, which never change its meaning, though
        `split` changes the order in which floats are added. `threads` is a thread kernel's.
        """
        own = self._options
        if threads is not None and not own.threads:
            raise TypeError(f"`{self._definition.name}` is a tile kernel, so it has no `threads`; its hint is `warps`")
        options = own._replace(
            grid=own.grid if grid is None else as_shape(grid),
            hints=with_hints(own.hints, warps=warps, stages=stages, cluster=cluster, split=split),
            threads=own.threads if threads is None else block_shape(threads),
        )
        return _version(self._definition, options)

    def compile(self, /, *args: Any, target: str | None = None, **options: Any) -> Compiled:
        """Compile for these arguments without launching.

        The target is by default the one that TILEWRIGHT_TARGET names, or else their GPU's, or else sm_90a.
        """
        _, variant, _ = self._variant(args, options, target)
        return compiled(variant)

    def explain(self, /, *args: Any, target: str | None = None, **options: Any) -> str:
        """What `compile` made of these arguments: what limits its speed, pieces, resources, checks and the pipeline.

        It is text, which a notebook shows with drawings.
        """
        return explanation(*self._variant(args, options, target))

    def __repr__(self) -> str:
        return f"<kernel {self._definition.name}>"

    def __reduce__(self) -> Any:
        function, own = self._definition.function, self._options
        if pickling.named(function) is self:
            return function.__qualname__
        options = {"grid": own.grid, "threads": own.threads or None, **own.hints._asdict()}
        given = {name: value for name, value in options.items() if value is not None}
        return pickling.using(self._without_options(), given).__reduce__()

    def _without_options(self) -> Any:
        """Return something that unpickles as the kernel on which `using` was called."""
        function, own = self._definition.function, self._options
        named = pickling.named(function)
        base = getattr(named, "kernel", named)  # of a tuned kernel
        if isinstance(base, Kernel) and base._definition is self._definition:
            return named if base is named else pickling.Recipe(getattr, named, "kernel")
        options = {"ordered": own.ordered, "floats": str(own.floats)}
        if own.threads:
            return pickling.public("thread_kernel", pickling.unwrapped(function), **options, threads=own.threads)
        return pickling.public("kernel", pickling.unwrapped(function), **options)

    def __deepcopy__(self, memo: Any = None) -> Kernel:
        return self  # as for a function

    __copy__ = __deepcopy__

    def _variant(
        self, args: tuple[Any, ...], options: dict[str, Any], target: str | None
    ) -> tuple[Form, Variant, Call]:
        definition, values = self._definition.unsplit(self._definition.bound(args, options))
        call = Call(definition.name, definition.parameters, definition.borrowed(values), self._options)
        destination = destination_of(call.device) if target is None else Destination.named(target)
        form = definition.form_for(call)
        return form, form.variant(form.analysis.judge(call.argument), call, destination), call

    def _form(self, values: list[Any]) -> Form:
        definition = self._definition
        return definition.form_for(Call(definition.name, definition.parameters, values, self._options))

    def _make_entry(self) -> None:
        self._deciding = self._definition.deciding
        self._plans: dict[Any, Callable[..., Any]] = {}
        self._pytorch_plans: dict[Any, Callable[..., Any]] = {}
        make = self._definition.entry_maker(self._deciding, for_pytorch=False)
        self._entry, self._key_of = make(self._plans, self._launch_slowly)

    def _make_pytorch_entry(self) -> None:
        """Put an entry for PyTorch's tensors in front of the usual one."""
        usual_entry = self._entry
        names = [parameter.name for parameter in self._definition.parameters]

        def otherwise(values: list[Any], extra: tuple[Any, ...], unknown: dict[str, Any]) -> None:
            if extra or unknown:
                self._require_complete(values, extra, unknown)
            usual_entry(**dict(zip(names, values, strict=True)))

        make = self._definition.entry_maker(self._deciding, for_pytorch=True)
        self._entry, self._pytorch_key_of = make(self._pytorch_plans, otherwise)

    def _learn_pytorch_launch(self, values: list[Any], plan: Plan) -> None:
        """Give the next launch on PyTorch tensors like these a fast path."""
        with self._definition.lock:
            if not self._pytorch_plans:
                self._make_pytorch_entry()
            remember(self._pytorch_plans, self._pytorch_key_of(*values), plan.runner(for_pytorch=True), _MAX_PLANS)

    def _require_complete(self, values: list[Any], extra: tuple[Any, ...], unknown: dict[str, Any]) -> None:
        """Raise unless the call gave each parameter a value, and nothing else."""
        problems = []
        if extra:
            problems.append("got 1 argument too many" if len(extra) == 1 else f"got {len(extra)} arguments too many")
        problems += [f"has no parameter `{name}`" for name in unknown]
        for parameter, value in zip(self._definition.parameters, values, strict=True):
            if value is MISSING:
                problems.append(f"is missing `{parameter.name}`")
        if problems:
            raise self._definition.refuse_call(", and ".join(problems))

    def _launch_slowly(self, values: list[Any], extra: tuple[Any, ...], unknown: dict[str, Any]) -> None:
        """Serve a launch that is the first of its kind, is wrong, or has other libraries' arrays."""
        self._require_complete(values, extra, unknown)
        if pytorch.TRACING.get():
            return
        definition = self._definition
        values = definition.converted(values)
        arrays = [value._array if isinstance(value, foreign.ForeignPartition) else value for value in values]
        with foreign.on_their_stream(arrays):
            serving, passed = definition.unsplit(values)
            kernel = self if serving is definition else _version(serving, self._options)
            plan = kernel._launch(serving.borrowed(passed))
        tensors = [x for x, p in zip(arrays, definition.parameters, strict=True) if p.name in plan.call.geometries]
        if kernel is self and tensors and all(map(pytorch.is_plain_on_gpu, tensors)):
            self._learn_pytorch_launch(values, plan)

    def _launch(self, values: list[Any]) -> Plan:
        run: Any = None
        with self._definition.lock, contextlib.suppress(AttributeError):  # `Call` names an argument of the wrong kind
            run = self._plans.get(self._key_of(*values))
        is_stale = run is None or run(*values)
        if is_stale:
            run = self._runner(values)
            run(*values, is_new=True)
        return run.plan

    def _runner(self, values: list[Any], *, any_scalars: bool = False) -> Callable[..., Any]:
        """Plan a launch. The returned function runs it, or returns True if a constant has changed since.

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
            if not any_scalars:
                remember(self._plans, self._key_of(*values), run, _MAX_PLANS)
            return run


def _version(definition: Definition, options: Options) -> Kernel:
    """Return the one kernel object with these options, so that repeated calls of `using` share its plans."""
    known = definition.versions.get(options)
    if known is None:
        return remember(definition.versions, options, Kernel(definition, options), _MAX_VERSIONS)
    return known
