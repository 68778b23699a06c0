"""The kernel object, and the paths that a launch takes from it to a plan."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilewright.backends.cuda.target import Target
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
from tilewright.runtime.gpu import CudaDevice
from tilewright.tensors import foreign, pytorch
from tilewright.tensors.geometry import as_shape

_MAX_PLANS = 1024
_MAX_VERSIONS = 256
_DEFAULT_TARGET = "sm_90a"


class Kernel:
    """A tile kernel or a thread kernel. Calling it launches one block for each piece of its outputs."""

    def __init__(self, definition: Definition, options: Options) -> None:
        self._definition, self._options = definition, options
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
        threads: Any = None,
    ) -> Kernel:
        """This kernel with launch options.

        `warps`, `stages` and `cluster` are a tile kernel's hints, which never change its meaning. `threads` is a thread
        kernel's.
        """
        own = self._options
        if threads is not None and not own.threads:
            raise TypeError(f"`{self._definition.name}` is a tile kernel, so it has no `threads`; its hint is `warps`")
        options = own._replace(
            grid=own.grid if grid is None else as_shape(grid),
            hints=with_hints(own.hints, warps=warps, stages=stages, cluster=cluster),
            threads=own.threads if threads is None else block_shape(threads),
        )
        return _version(self._definition, options)

    def compile(self, /, *args: Any, target: str | None = None, **options: Any) -> Compiled:
        """Compile for these arguments without launching. The target is by default their GPU's, or else sm_90a."""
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
        named = pickling.named(function)
        if named is self:
            return function.__qualname__
        base = getattr(named, "kernel", named)  # of a tuned kernel
        if isinstance(base, Kernel) and base._definition is self._definition:
            recipe = named if base is named else pickling.Recipe(getattr, named, "kernel")
        else:
            name, threads = ("thread_kernel", {"threads": own.threads}) if own.threads else ("kernel", {})
            recipe = pickling.public(
                name, pickling.unwrapped(function), ordered=own.ordered, floats=str(own.floats), **threads
            )
        options = {"grid": own.grid, "threads": own.threads or None, **own.hints._asdict()}
        return pickling.using(
            recipe, {name: value for name, value in options.items() if value is not None}
        ).__reduce__()

    def __deepcopy__(self, memo: Any = None) -> Kernel:
        return self  # as for a function

    __copy__ = __deepcopy__

    def _variant(
        self, args: tuple[Any, ...], options: dict[str, Any], target: str | None
    ) -> tuple[Form, Variant, Call]:
        definition, values = self._definition.unsplit(self._definition.bound(args, options))
        call = Call(definition.name, definition.parameters, definition.borrowed(values), self._options)
        if target is None:
            target = call.device.target if isinstance(call.device, CudaDevice) else _DEFAULT_TARGET
        chosen = Target.named(target)
        form = definition.form_for(call)
        return form, form.variant(form.analysis.judge(call.argument), call, chosen), call

    def _form(self, values: list[Any]) -> Form:
        definition = self._definition
        return definition.form_for(Call(definition.name, definition.parameters, values, self._options))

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
        if run is None or run(*values):
            (run := self._runner(values))(*values, True)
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


def _version(definition: Definition, options: Options) -> Kernel:
    known = definition.versions.get(options)
    return known or remember(definition.versions, options, Kernel(definition, options), _MAX_VERSIONS)
