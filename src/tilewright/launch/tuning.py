"""`@tw.autotune`."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright import disk_cache, pickling
from tilewright.backends.cuda.setting import Hints
from tilewright.frontend.constants import MISSING, constant_key
from tilewright.frontend.source import find_source
from tilewright.launch import gradients, tuning_partitions
from tilewright.launch.dispatcher import MayFailError
from tilewright.launch.entry import MISSES
from tilewright.launch.forms import Compiled, compiled
from tilewright.launch.kernel import Kernel, version
from tilewright.launch.memo import remember
from tilewright.launch.signature import adapted
from tilewright.launch.targets import destination_of
from tilewright.launch.trials import UNFIT, Progress, Trials
from tilewright.launch.tuning_keys import (
    QUICK_CLASSIFIERS,
    exact_shape,
    grid_class,
    listing_class,
    shape_class,
    stable_text,
)
from tilewright.launch.tuning_partitions import KEYWORDS, for_output
from tilewright.runtime.device import Device
from tilewright.runtime.devices import get_device
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.locks import new_lock
from tilewright.runtime.recording import CaptureError, is_recording
from tilewright.tensors import foreign, pytorch
from tilewright.tensors.listings import Distinct, Segments
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor

Configuration = dict[str, Any]
_OPTIONS = (*Hints._fields, "threads")
MAX_CONFIGURATIONS = 1024
_MAX_CHOICES = 1024


def autotune(configurations: Sequence[Any] = ({},), /, **choices: Sequence[Any]) -> Callable[[Kernel], TunedKernel]:
    """Let a kernel find its fastest configuration, for each GPU and each class of shapes.

    A configuration gives partition shapes to outputs, values to `tw.Const`s, and `warps`, `stages`, `cluster`, `split`
    or `threads`, all by name. Each of `configurations` is tried with every combination of the `choices`.
    """
    if not isinstance(configurations, list | tuple) or not all(isinstance(each, Mapping) for each in configurations):
        raise TypeError("autotune takes lists of choices by name, or a list of dicts, as in @tw.autotune(BK=[32, 64])")
    for name, values in choices.items():
        if not isinstance(values, list | range):
            raise TypeError(f"the choices for `{name}` must be a list, not {values!r}")
    combined = itertools.islice(itertools.product(configurations, *choices.values()), MAX_CONFIGURATIONS + 1)
    expanded = [{**base, **dict(zip(choices, values, strict=True))} for base, *values in combined]
    if not 1 <= len(expanded) <= MAX_CONFIGURATIONS:
        raise ValueError(f"autotune needs from 1 to {MAX_CONFIGURATIONS} configurations")
    return lambda kernel: TunedKernel(kernel, expanded, None)


class _Choice(NamedTuple):
    number: int  # of the configuration
    is_for_class: bool  # or else only for these shapes, which the choice for their class does not fit


class _Shortcut(NamedTuple):
    """Launches a class's configuration with no look at the shapes. Its `cautious` kernel raises if they may not fit."""

    number: int
    configuration: Configuration
    kernel: Kernel
    pieces: list[tuple[str, int | str, Any]]  # each after its output's name, and position or keyword in the call
    constants: dict[str, Any]
    listing: list[str]  # which of `splits` and `rows` the call gives for its partitions

    def launch(self, args: list[Any], options: dict[str, Any], grid: Any) -> None:
        _, configuration, kernel, pieces, constants, listing = self
        given = listing and {keyword: options.pop(keyword) for keyword in listing}
        for name, place, piece in pieces:
            holder: Any = args if place.__class__ is int else options
            if given:
                own = {keyword: for_output(value, name) for keyword, value in given.items()}
                holder[place] = foreign.partition(holder[place], piece, **own)
            else:
                holder[place] = foreign.partition(holder[place], piece)
        if grid is not None:
            kernel = kernel.using(grid=grid(configuration) if callable(grid) else grid)
        if options or constants:
            kernel._entry(*args, **options, **constants)
        else:
            kernel._entry(*args)


class TunedKernel:
    """A kernel that takes a plain tensor for each output whose partition is tuned. What a call gives is not tuned.

    A call may add the `splits` and `rows` of `Tensor.partition`: for every output, or as a dict by outputs' names.
    """

    def __init__(self, kernel: Kernel, configurations: list[Configuration], grid: Any) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError("@tw.autotune goes above @tw.kernel or @tw.thread_kernel")
        self.kernel = kernel
        self._configurations = configurations
        self._grid = grid
        self._definition = definition = kernel._definition
        self._kinds = {parameter.name: parameter.kind for parameter in definition.parameters}
        tunable = [*(name for name, kind in self._kinds.items() if kind in ("out", "const")), *_OPTIONS]
        for name in itertools.chain(*configurations):
            if name not in tunable:
                choices = ", ".join(tunable)
                raise ValueError(f"`{definition.name}` has nothing to tune named `{name}`; choose from {choices}")
        self._kernels = [
            kernel.using(**{k: v for k, v in each.items() if k not in self._kinds}) for each in configurations
        ]
        self._lock = new_lock()
        self._by_arguments: dict[Any, _Choice] = {}
        self._by_class: dict[str, int] = {}
        self._shortcuts: dict[Any, _Shortcut | None] = {}  # None for a class whose shapes must be tried one by one
        self._grid_class = grid_class(grid)
        self._classifiers = {name: QUICK_CLASSIFIERS.get(kind, type) for name, kind in self._kinds.items()}
        self._in_order = list(self._classifiers.values())
        self._keywords = [keyword for keyword in KEYWORDS if keyword not in self._kinds]
        self._classifiers |= dict.fromkeys(self._keywords, listing_class)
        functools.update_wrapper(self, definition.function, updated=())

    def __call__(self, /, *args: Any, **options: Any) -> None:
        key: Any
        try:
            key = self._grid_class, len(args), *map(operator.call, self._in_order, args)
            if options:
                key += *options, *[self._classifiers[name](x) for name, x in options.items()]
            shortcut = None if pytorch.interceptor() else self._shortcuts.get(key)
        except MISSES:
            key = shortcut = None
        if shortcut is None:
            return self._launch_chosen(args, options, key)
        try:
            return shortcut.launch([*args], {**options}, self._grid)
        except MayFailError:
            self._shortcuts[key] = None
        except UNFIT:
            if self._choose(self._given(args, options), unless=shortcut.number).number == shortcut.number:
                raise
            self._shortcuts[key] = None
        return self._launch_chosen(args, options, key)

    def _launch_chosen(self, args: tuple[Any, ...], options: dict[str, Any], key: Any) -> None:
        """Choose for these very arguments, and leave a shortcut for others of the class that `key` names."""
        if pytorch.TRACING.get():
            return
        if (interceptor := pytorch.interceptor()) and interceptor.launch_tuned(self, args, options):
            return
        given = self._given(args, options)
        number, is_for_class = self._launch_fitting(given, lambda _, kernel, values: kernel(**values))
        if is_for_class and key is not None and key not in self._shortcuts:
            remember(self._shortcuts, key, self._shortcut(number, given, len(args), options), _MAX_CHOICES)

    def _launch_fitting(self, given: dict[str, Any], launch: Callable[[int, Kernel, dict[str, Any]], None]) -> _Choice:
        """Call `launch` with the chosen configuration's number, kernel and arguments, or another's if it is unfit."""
        choice = self._choose(given)
        kernel, values = self._bind(choice.number, given)
        try:
            launch(choice.number, kernel, values)
        except UNFIT:  # a scalar or a global may differ from those that the choice was made with
            other, _ = self._choose(given, unless=choice.number)
            if other == choice.number:
                raise
            launch(other, *self._bind(other, given))
            return _Choice(other, is_for_class=False)
        return choice

    def _shortcut(
        self, number: int, given: dict[str, Any], positional: int, options: dict[str, Any]
    ) -> _Shortcut | None:
        configuration = self._configurations[number]
        listing = [keyword for keyword in self._keywords if keyword in options]
        if listing and any(map(_is_partition, given.values())):
            return None
        tuned = {name: value for name, value in configuration.items() if name in self._kinds}
        positions = dict(zip(self._kinds, range(positional), strict=False))
        outputs = [name for name in tuned if self._kinds[name] == "out" and given.get(name) is not None]
        pieces = [(name, positions.get(name, name), tuned[name]) for name in outputs if not _is_partition(given[name])]
        constants = {name: x for name, x in tuned.items() if self._kinds[name] == "const" and name not in given}
        kernel = version(self._definition, self._kernels[number]._options._replace(cautious=True))
        return _Shortcut(number, configuration, kernel, pieces, constants, listing)

    def using(self, *, grid: Any) -> TunedKernel:
        """Return this kernel with a grid, or with a function that gives one for a configuration."""
        tuned = object.__new__(TunedKernel)
        tuned.__dict__ = {**self.__dict__, "_grid": grid, "_grid_class": grid_class(grid)}  # they share their choices
        return tuned

    def best(self, /, *args: Any, **options: Any) -> Configuration:
        """Return the configuration for these arguments, tuning first if need be. None of them is written."""
        return dict(self._configurations[self._choose(self._given(args, options)).number])

    def vjp(self, /, *args: Any, grads: Mapping[str, Any], wrt: Any = None, **options: Any) -> dict[str, Any]:
        """`Kernel.vjp`, in the best configuration of the forward pass."""
        gradients.refuse_vjp_while_tracing()  # before tuning, which needs real tensors
        kernel, values = self._chosen(args, options)
        return gradients.vjp(self._definition, kernel._options, self._definition.bound((), values), grads, wrt)

    def compile(self, /, *args: Any, target: str | None = None, **options: Any) -> Compiled:
        """`Kernel.compile`, in the best configuration."""
        kernel, values = self._chosen(args, options)
        _, choice, _ = kernel._choice((), values, target)
        return compiled(choice.variant)

    def explain(self, /, *args: Any, target: str | None = None, **options: Any) -> str:
        """`Kernel.explain`, in the best configuration."""
        kernel, values = self._chosen(args, options)
        given = self._given(args, options)
        passed = {name for name, x in given.items() if self._kind(name) == "const" or _is_partition(x)}
        chosen = _show({name: x for name, x in self.best(*args, **options).items() if name not in passed})
        is_timed = isinstance(_device_of(self._as_tensors(given)), CudaDevice)
        remark = f"tuned to {chosen}" if is_timed else f"on the CPU, nothing is timed: it takes {chosen}"
        return kernel._explanation((), values, target, [remark])

    def __repr__(self) -> str:
        return f"<tuned kernel {self._definition.name}>"

    def __reduce__(self) -> Any:
        named = pickling.named(self._definition.function)
        if named is self:
            return self._definition.function.__qualname__
        if not isinstance(named, TunedKernel) or named._configurations is not self._configurations:
            named = pickling.decorated(pickling.public("autotune", self._configurations), self.kernel)
        return pickling.using(named, {"grid": self._grid}).__reduce__()

    def __deepcopy__(self, memo: Any = None) -> TunedKernel:
        return self  # as for a function

    __copy__ = __deepcopy__

    def _chosen(self, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Kernel, dict[str, Any]]:
        given = self._given(args, options)
        return self._bind(self._choose(given).number, given)

    def _given(self, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        """Name a call's arguments. An output's `rows` lie under "rows of <output>", and its `splits` likewise."""
        given = dict(zip(self._kinds, args, strict=False))
        options = dict(options)
        listing = {keyword: value for keyword in self._keywords if (value := options.pop(keyword, None)) is not None}
        if len(args) > len(given) or any(name in given or name not in self._kinds for name in options):
            raise self._definition.refuse_call("cannot take these arguments")
        given |= options
        outputs = [name for name, kind in self._kinds.items() if kind == "out"]
        for keyword, value in listing.items():
            if not outputs:
                raise self._definition.refuse_call(f"has no tw.Out to {'split' if keyword == 'splits' else 'index'}")
            if isinstance(value, dict) and (unknown := [name for name in value if name not in outputs]):
                raise self._definition.refuse_call(f"got `{keyword}` for `{unknown[0]}`, which is not a tw.Out")
            for name in outputs:
                if (own := for_output(value, name)) is None:
                    continue
                if tuning_partitions.is_listed(adapted(given.get(name))):
                    raise self._definition.refuse_call(f"got `{keyword}`, and a partition that has its own")
                given[f"{keyword} of {name}"] = adapted(own)
        return given

    def _kind(self, name: str) -> str:
        return self._kinds.get(name, "in")

    def _bind(self, number: int, given: dict[str, Any]) -> tuple[Kernel, dict[str, Any]]:
        """Return the kernel and the arguments that launch one configuration."""
        configuration = self._configurations[number]
        kernel = self._kernels[number]
        values = {}
        for name, kind, _, default, *_ in self._definition.parameters:
            if kind == "const":
                default = configuration.get(name, default)
            value = given.get(name, default)
            if value is MISSING:
                raise self._definition.refuse_call(f"is missing `{name}`")
            if kind == "out" and value is not None:
                value = adapted(value)
                own = {keyword: given[key] for keyword in KEYWORDS if (key := f"{keyword} of {name}") in given}
                if name in configuration and not _is_partition(value):
                    value = foreign.partition(value, configuration[name], **own)
                elif own and _is_partition(value):
                    value = foreign.partition(foreign.whole(value), value.shape, **own)
            values[name] = value
        grid = self._grid(configuration) if callable(self._grid) else self._grid
        if grid is not None:
            kernel = kernel.using(grid=grid)
        return kernel, values

    def _choose(self, given: dict[str, Any], unless: int | None = None) -> _Choice:
        """Pick a configuration. `unless` is one whose launch raised, and is kept if it fits all the same."""
        key = constant_key(self._grid), *((name, self._exact_key(name, value)) for name, value in given.items())
        if (choice := self._by_arguments.get(key)) is not None and unless is None:
            return choice
        with self._lock, foreign.on_their_stream(map(foreign.whole, given.values())):
            tensors = self._as_tensors(given)
            if unless is not None and not self._why_unfit(unless, tensors, by_trial=False):
                return _Choice(unless, is_for_class=False)
            return remember(self._by_arguments, key, self._look_up(tensors), _MAX_CHOICES)

    def _exact_key(self, name: str, value: Any) -> Any:
        kind = self._kind(name)
        if kind == "const":
            return constant_key(value)
        if kind not in ("in", "out", "atomic"):
            return None
        value = adapted(value)
        if _is_partition(value):
            return value.shape, tuning_partitions.table_lengths(value), self._exact_key(name, foreign.whole(value))
        if isinstance(value, Distinct | Segments):
            return repr(value)
        if pytorch.is_tensor(value):
            return value.shape, value.stride(), value.dtype, value.device
        if isinstance(value, Tensor):
            return value._geometry
        return foreign.from_dlpack(value)._geometry if foreign.is_array(value) else None

    def _as_tensors(self, given: dict[str, Any]) -> dict[str, Any]:
        names = list(self._kinds)
        values = [given.get(name) if self._kinds[name] == "const" else adapted(given.get(name)) for name in names]
        tensors = dict(zip(names, self._definition.borrowed([*map(tuning_partitions.borrowed, values)]), strict=True))
        tensors |= {
            key: foreign.borrow(x) if foreign.is_array(x) else x for key, x in given.items() if key not in names
        }
        return {name: value for name, value in tensors.items() if name in given}

    def _look_up(self, given: dict[str, Any]) -> _Choice:
        """Find the choice in memory or on disk, or else make it by trials."""
        device = _device_of(given)
        target = destination_of(device).target  # before any trial, which would take its error for a bad fit
        if not isinstance(device, CudaDevice):
            number = self._first_that_fits(given)
            return _Choice(number, is_for_class=number == 0)
        keys = self._keys(f"{device.model}, as {target.name}", given)
        for key in keys:
            if key not in self._by_class and (stored := disk_cache.read(key)):
                self._by_class[key] = int(stored)
            if key not in self._by_class:
                break
            if not self._why_unfit(self._by_class[key], given):
                return _Choice(self._by_class[key], is_for_class=key == keys[0])
        self._by_class[key] = number = self._tune(given)
        disk_cache.write(key, str(number).encode())
        return _Choice(number, is_for_class=key == keys[0])

    def _keys(self, gpu: str, given: dict[str, Any]) -> tuple[str, str]:
        """Return the key for this class of shapes, and the one for these exact shapes, in case that choice is unfit."""
        classes = [
            f"{name}={stable_text(value) if self._kind(name) == 'const' else shape_class(value)}"
            for name, value in given.items()
        ]
        settings = map(stable_text, (self._configurations, self._grid_class, self.kernel._options))
        of_class = disk_cache.key_of("tuning", gpu, self._description(given), *settings, *sorted(classes))
        return of_class, disk_cache.key_of(of_class, stable_text(self._grid), *map(exact_shape, given.values()))

    def _description(self, given: dict[str, Any]) -> str:
        """Identify the kernel by its source and by its IR, which also reflects its globals and helpers."""
        source = ast.unparse(find_source(self._definition.function).node)
        for number in range(len(self._configurations)):
            with contextlib.suppress(*UNFIT):
                kernel, values = tuning_partitions.served(*self._bind(number, given))
                return source + kernel._form(list(values.values())).identity
        return source

    def _why_unfit(self, number: int, given: dict[str, Any], *, by_trial: bool = True) -> Exception | None:
        try:
            kernel, values = tuning_partitions.served(*self._bind(number, given))
            planned = kernel._dispatcher.plan(kernel._options.grid, list(values.values())).specialisation
        except UNFIT as error:
            return error
        if not by_trial or is_recording(planned.device) or not planned.may_fail_by_shape:
            return None
        trials = self._trials(given)
        trials.check(number)
        return trials.unfit.get(number)

    def _first_that_fits(self, given: dict[str, Any]) -> int:
        """Choose without timing, since the simulator's times say nothing about a GPU's."""
        errors = []
        for number in range(len(self._configurations)):
            if (error := self._why_unfit(number, given)) is None:
                return number
            errors.append(error)
        raise self._none_fits(errors[0])

    def _trials(self, given: dict[str, Any]) -> Trials:
        pieces = {key: value for key, value in given.items() if isinstance(value, Partition)}
        whole = {key: foreign.whole(value) for key, value in given.items()}

        def bind(number: int, values: dict[str, Any]) -> Any:
            cut = {key: tuning_partitions.cut_like(model, values[key]) for key, model in pieces.items()}
            return self._bind(number, values | cut)

        written = [key for key, x in whole.items() if self._kind(key) in ("out", "atomic") and isinstance(x, Tensor)]
        return Trials(bind, whole, written)

    def _tune(self, given: dict[str, Any]) -> int:
        name = self._definition.name
        if is_recording(_device_of(given)):
            raise CaptureError(f"`{name}` cannot be tuned while a graph is recorded; launch it once beforehand")
        self._bind(0, given)  # a wrong call is no reason to try the others
        trials = self._trials(given)
        progress = Progress(name, len(self._configurations))
        best = trials.fastest(len(self._configurations), progress)
        if best is None:
            progress.finish("no configuration fits")
            raise self._none_fits(trials.unfit[0])
        number, milliseconds = best
        outcome = f"{_show(self._configurations[number])} takes {milliseconds * 1e3:.1f} µs"
        if trials.unfit:
            outcome += f"; {len(trials.unfit)} did not fit"
        progress.finish(outcome)
        return number

    def _none_fits(self, first: Exception) -> Exception:
        first.add_note(f"No configuration fits. This is the error of the first, {_show(self._configurations[0])}.")
        return first


def _device_of(given: dict[str, Any]) -> Device:
    for value in map(foreign.whole, given.values()):
        if isinstance(value, Tensor):
            return value._geometry.device
    return get_device()


def _is_partition(value: Any) -> bool:
    return isinstance(value, Partition | foreign.ForeignPartition | foreign.ForeignListedPartition)


def _show(configuration: Configuration) -> str:
    if not configuration:
        return "its defaults"
    return ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in configuration.items())
