"""The kernel object."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright import pickling
from tilewright.launch import gradients
from tilewright.launch.call import Call
from tilewright.launch.definition import Definition
from tilewright.launch.dispatcher import Dispatcher
from tilewright.launch.explain import explanation
from tilewright.launch.explain_gradients import explain_gradients
from tilewright.launch.forms import Choice, Compiled, Form, compiled
from tilewright.launch.memo import remember
from tilewright.launch.options import Options, block_shape, with_hints
from tilewright.launch.recorded import recording_entry
from tilewright.launch.targets import Destination, destination_of
from tilewright.tensors.geometry import Shape, as_shape

_MAX_VERSIONS, _MAX_GRIDS = 256, 64
_new, _new_tuple = object.__new__, tuple.__new__


class Kernel:
    """A tile kernel or a thread kernel. Calling it launches one block for each piece of its outputs."""

    def __init__(self, definition: Definition, options: Options) -> None:
        self._definition = definition
        self._options = options
        self._dispatcher = Dispatcher.of(definition, options)
        self._entry = self._dispatcher.entry(options.grid)
        if options.differentiable:
            self._entry = recording_entry(definition, options, self._entry)
        self._hinted: dict[Any, Kernel] = {}  # those with no grid, by the hints as `using` was given them
        self._with_grids: dict[Shape, Kernel] = {}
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
        kernel = self
        if not (warps is None and stages is None and cluster is None and split is None and threads is None):
            # Their classes too, since 4.0 must be refused although 4 was taken.
            key = (
                warps,
                stages,
                cluster,
                split,
                threads,
                type(warps),
                type(stages),
                type(cluster),
                type(split),
                type(threads),
            )
            try:
                kernel = self._hinted[key]
            except KeyError:
                kernel = remember(self._hinted, key, self._with_hints(*key[:5]), _MAX_VERSIONS)
            except TypeError:  # a list, or a size that PyTorch is tracing
                kernel = self._with_hints(*key[:5])
            grid = self._options.grid if grid is None else grid
        return kernel if grid is None else kernel._with_grid(as_shape(grid, is_grid=True))

    def _with_hints(self, warps: Any, stages: Any, cluster: Any, split: Any, threads: Any) -> Kernel:
        own = self._options
        if threads is not None and not own.threads:
            raise TypeError(f"`{self._definition.name}` is a tile kernel, so it has no `threads`; its hint is `warps`")
        options = own._replace(
            grid=None,
            hints=with_hints(own.hints, warps=warps, stages=stages, cluster=cluster, split=split),
            threads=own.threads if threads is None else block_shape(threads),
        )
        return version(self._definition, options)

    def _with_grid(self, grid: Shape) -> Kernel:
        """A grid may be new in each launch, so this makes only what depends on it."""
        kernel = self._with_grids.get(grid)
        if kernel is None:
            kernel = _new(Kernel)
            kernel.__dict__ = self.__dict__.copy()
            kernel._options = _new_tuple(Options, (grid, *self._options[1:]))
            kernel._entry = self._dispatcher.entry(grid)
            if self._options.differentiable:
                kernel._entry = recording_entry(self._definition, kernel._options, kernel._entry)
            remember(self._with_grids, grid, kernel, _MAX_GRIDS)
        return kernel

    def vjp(self, /, *args: Any, grads: Mapping[str, Any], wrt: Any = None, **options: Any) -> dict[str, Any]:
        """The gradients of the tensors named in `wrt`, by default every input of floats, from those of the outputs.

        It takes the arguments as they were before the launch, and writes none. `grads` maps outputs' names to their
        gradients, and one that is left out is zero. `wrt` may name an output, for the gradient of its old contents.
        """
        gradients.refuse_vjp_while_tracing()
        return gradients.vjp(self._definition, self._options, self._definition.bound(args, options), grads, wrt)

    def compile(self, /, *args: Any, target: str | None = None, **options: Any) -> Compiled:
        """Compile for these arguments without launching.

        The target is by default the one that TILEWRIGHT_TARGET names, or else their GPU's, or else sm_90a.
        """
        _, choice, _ = self._choice(args, options, target)
        return compiled(choice.variant)

    def explain(self, /, *args: Any, target: str | None = None, **options: Any) -> str:
        """What `compile` made of these arguments: what limits its speed, pieces, resources, checks and the pipeline.

        It is text, which a notebook shows with drawings.
        """
        return self._explanation(args, options, target)

    def _explanation(
        self, args: tuple[Any, ...], options: dict[str, Any], target: str | None, remarks: Sequence[str] = ()
    ) -> str:
        form, choice, call = self._choice(args, options, target)
        notes = []
        if self._options.differentiable:
            definition, values = self._definition.with_tables(self._definition.bound(args, options))
            destination = _destination(call, target)
            notes = explain_gradients(form.analysis.program, call, definition.parameters, values, destination)
        return explanation(form, choice, call, remarks, notes)

    if not TYPE_CHECKING:

        def __getitem__(self, key: Any) -> None:
            message = "a kernel takes no [blocks, threads]: pass y.partition(shape), and one block runs for each piece"
            raise TypeError(f"{message}. With no tw.Out, write {self._definition.name}.using(grid=blocks)(...)")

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
        if own.differentiable:  # only then, so that older versions can load the other pickles
            options["differentiable"] = True
        if own.threads:
            return pickling.public("thread_kernel", pickling.unwrapped(function), **options, threads=own.threads)
        return pickling.public("kernel", pickling.unwrapped(function), **options)

    def __deepcopy__(self, memo: Any = None) -> Kernel:
        return self  # as for a function

    __copy__ = __deepcopy__

    def _choice(self, args: tuple[Any, ...], options: dict[str, Any], target: str | None) -> tuple[Form, Choice, Call]:
        definition, values = self._definition.with_tables(self._definition.bound(args, options))
        call = Call(definition.name, definition.parameters, definition.borrowed(values), self._options)
        destination = _destination(call, target)
        form = definition.form_for(call)
        return form, form.choose(form.analysis.judge(call.argument, call.any_argument), call, destination), call

    def _form(self, values: list[Any]) -> Form:
        definition = self._definition
        return definition.form_for(Call(definition.name, definition.parameters, values, self._options))


def _destination(call: Call, target: str | None) -> Destination:
    return destination_of(call.device) if target is None else Destination.named(target)


def version(definition: Definition, options: Options) -> Kernel:
    """Return the one kernel object with these options."""
    known = definition.versions.get(options)
    if known is None:
        return remember(definition.versions, options, Kernel(definition, options), _MAX_VERSIONS)
    return known
