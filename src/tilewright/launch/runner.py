"""Generates the two Python functions on a launch's fast path, where each microsecond shows.

The entry function is what users call, and it looks up a plan. That plan's run function checks what a key cannot say,
and fires. Each has a second version for PyTorch's tensors.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from tilewright.frontend.constants import MISSING, constant_key
from tilewright.frontend.guards import Guard
from tilewright.launch.generated import define, listed
from tilewright.launch.signature import Parameter
from tilewright.runtime.recording import CAPTURES, PyTorch
from tilewright.tensors import pytorch


def entry_maker(
    name: str, parameters: Sequence[Parameter], deciding: Collection[str], for_pytorch: bool
) -> Callable[..., Any]:
    """Generate `make(plans, slow)`, which returns the entry function, and a function that only computes its key.

    The key has what is quick to get: geometries, constants, and the scalars in `deciding`, which decide checks. A call
    that is unusual, wrong or new goes to `slow`. Our own names start with `_tw_`, to keep clear of the parameters'.
    """
    namespace: dict[str, Any] = {"_tw_key": constant_key, "_tw_int": int, "_tw_float": float, "_tw_bool": bool}
    namespace["_tw_misses"] = (KeyError, AttributeError)
    if for_pytorch:
        namespace["_tw_misses"] += (RuntimeError, TypeError)
        namespace["_tw_plain"] = pytorch.plain_classes()
    positional: list[str] = []
    keywords: list[str] = []
    conversions, key, pointers = [], [], []
    for i, parameter in enumerate(parameters):
        x = parameter.name
        namespace[f"_tw_default{i}"] = parameter.default
        if parameter.keyword_only:
            keywords.append(f"{x}=_tw_default{i}")
        else:
            positional.append(f"{x}=_tw_default{i}")
        if parameter.scalar is not None:
            namespace[f"_tw_convert{i}"] = parameter.convert
            conversions.append(f"if {_needs_conversion(parameter)}: {x} = _tw_convert{i}({x})")
            if x in deciding:
                key.append(x)
        elif parameter.kind == "const":
            key.append(f"{x} if {x}.__class__ is _tw_int else _tw_key({x})")
        elif for_pytorch:
            pointers.append(f"_tw_pointer{i}")
            key.append(_pytorch_key(parameter, pointers[-1]))
        elif parameter.kind == "out":
            key.append(f"{x}._cut")
        else:
            key.append(f"None if {x} is None else {x}._geometry")
    values = listed(parameter.name for parameter in parameters)
    lines = [
        "def make(_tw_plans, _tw_slow):",
        f"    def launch({listed(positional)}*_tw_extra, {listed(keywords)}**_tw_unknown):",
        "        try:",
        *(f"            {line}" for line in conversions),
        f"            _tw_run = _tw_plans[({listed(key)})]",
        "        except _tw_misses:",
        "            _tw_run = None",
        f"        if _tw_run is None or _tw_extra or _tw_unknown or _tw_run({values}{listed(pointers)}):",
        f"            _tw_slow([{values}], _tw_extra, _tw_unknown)",
        f"    return launch, lambda {values}: ({listed(key)})",
    ]
    return define(name, lines, namespace)


def _needs_conversion(parameter: Parameter) -> str:
    """The condition under which a scalar cannot be sent as it is."""
    x = parameter.name
    if parameter.kind == "typed":
        return "True"
    if parameter.kind == "int":
        return f"{x}.__class__ is not _tw_int or not {-(2**63)} <= {x} < {2**63}"
    return f"{x}.__class__ is not _tw_{parameter.kind}"


def _pytorch_key(parameter: Parameter, pointer: str) -> str:
    """The part of the key for one PyTorch tensor. Evaluating it also assigns the variable named `pointer`."""
    x = parameter.name
    tensor = f"{x}._array" if parameter.kind == "out" else x
    description = ", ".join(
        [
            f"_tw_plain[{tensor}.__class__] and {tensor}.shape",
            f"{tensor}.is_contiguous() or {tensor}.stride()",
            f"{tensor}.dtype",
            f"{tensor}.get_device()",
            f"({pointer} := {tensor}.data_ptr()) & 15",
            f"{tensor}.is_neg()",
        ]
    )
    if parameter.kind == "out":
        return f"{x}.shape, {description}"
    return f"({pointer} := None) if {x} is None else ({description})"


class _Issue(NamedTuple):
    """The part of a run function that depends on whose tensors it takes."""

    before_overlap_test: list[str]
    after_overlap_test: list[str]
    namespace: dict[str, Any]


def run_maker(
    name: str, kinds: Sequence[str], guards: Sequence[Guard], is_current: Callable[[], bool], for_pytorch: bool
) -> Any:
    """Generate `make(plan, ...)`, which returns the run function. That returns True if the plan cannot serve.

    `kinds` has, for each parameter, "in", "out", "atomic", "scalar", "const", or "absent" for an input that is None.
    The run function takes their values. For PyTorch it takes the tensors' pointers too, and otherwise whether the plan
    is so new that its guards need no check. In it, parameter i is `a<i>`, its pointer `p<i>` and its storage `s<i>`.
    """

    def indices(*wanted: str) -> list[int]:
        return [i for i, kind in enumerate(kinds) if kind in wanted]

    tensors = indices("in", "out", "atomic")
    outputs = indices("out", "atomic")
    parameters = _variables("a", range(len(kinds)))
    sent = _variables("p", tensors) + _variables("a", indices("scalar"))
    if for_pytorch:
        parameters += _variables("p", indices("in", "out", "atomic", "absent"))
        issue, whole = _issue_for_pytorch(tensors, outputs, sent), "_array"
    else:
        issue, whole = _issue(tensors, outputs, sent), "_tensor"
    namespace = {"MISSING": MISSING, "is_current": is_current, "CAPTURES": CAPTURES, **issue.namespace}
    unchanged = ["True"]
    for i, guard in enumerate(guards):
        namespace |= {f"holder{i}": guard.holder, f"seen{i}": guard.seen, f"holds{i}": guard.holds}
        unchanged.append(f"(holder{i}{guard.lookup} is seen{i} or holds{i}())" if guard.lookup else f"holds{i}()")
    overlap_tests = []
    for n, (a, b) in enumerate(conflicting_pairs([i in outputs for i in tensors])):
        distance = f"p{tensors[a]} - p{tensors[b]}"
        overlap_tests.append(f"if low{n} < {distance} < high{n}: plan.refuse_overlap({a}, {b}, {distance})")
    lines = [
        "def make(plan, device, watched, limits):",
        "    fire, lock, current_queue, ordinal = plan.fire, device.lock, device.queue.get, device.dlpack_id[1]",
        "    log, unseen = device.watch.log, device.watch.unseen",
        *(f"    low{n}, high{n} = limits[{n}]" for n in range(len(overlap_tests))),
        *(f"    size{i}, end{i} = plan.regions[{n}].itemsize, plan.bounds[{n}][1]" for n, i in enumerate(tensors)),
        f"    def run({parameters}is_new=False):",
        "        try:",
        f"            same = {' and '.join(unchanged)}",
        "        except Exception:",
        "            same = False",
        "        if not (same or is_new or is_current()): return True",
        *(f"        a{i} = a{i}.{whole}" for i in indices("out")),
        *(f"        {line}" for line in (*issue.before_overlap_test, *overlap_tests, *issue.after_overlap_test)),
        "    return run",
    ]
    return define(name, lines, namespace)


def _issue(tensors: list[int], outputs: list[int], sent: str) -> _Issue:
    """Fire at once if no storage needs bookkeeping and nothing is being watched or recorded."""
    ready = [f"s{i}.writable_on is queue" if i in outputs else f"s{i}.readable_on is queue" for i in tensors]
    ready.append("not (watched or log or unseen or CAPTURES)")
    ready.append("not (PyTorch.current_stream(ordinal) and PyTorch.is_capturing())")
    any_is_lent = " or ".join(f"s{i}.lender" for i in tensors) if tensors else "False"
    storages = f"({_variables('s', tensors)})"
    before = [f"p{i}, s{i} = a{i}._pointer, a{i}._storage" for i in tensors]
    after = [
        "queue = current_queue()",
        "with lock:",
        f"    if {' and '.join(ready)}:",
        f"        if {any_is_lent}: plan.admit({storages})",
        f"        return fire(queue.handle, 0, {sent})",
        f"    plan.run(queue, {storages}, ({sent}))",
    ]
    return _Issue(before, after, {"PyTorch": PyTorch})


def _issue_for_pytorch(tensors: list[int], outputs: list[int], sent: str) -> _Issue:
    """Fire on PyTorch's stream, and leave anything doubtful to the slow path."""
    namespace = {
        "stream_of": pytorch.current_stream(),
        "keep_for": pytorch.keep_for,
        "written": pytorch.mark_written(),
        "modes": pytorch.dispatch_modes(),
        "forward": pytorch.forward_mode(),
    }
    covered = (f"p{i} and a{i}.storage_offset() * size{i} + end{i} <= a{i}.untyped_storage().nbytes()" for i in tensors)
    before = [
        "if modes._is_in_torch_dispatch_mode or forward._current_level >= 0: return True",
        f"if not ({' and '.join(covered)}): return True",
    ]
    after = [
        "stream = stream_of(ordinal)",
        # PyTorch orders its own memory, unless one of our tensors is the same memory and may be on another stream.
        "if CAPTURES or ((stream or device.has_streams) and device.imports.visible): return True",
        f"if stream: keep_for(stream, ({_variables('a', tensors)}))",
        "with lock:",
        f"    if watched or unseen or log: plan.run(device.foreign_queue(stream), (), ({sent}))",
        f"    else: fire(stream, 0, {sent})",
        f"written(({_variables('a', outputs)}))",
    ]
    return _Issue(before, after, namespace)


def _variables(prefix: str, numbers: Iterable[int]) -> str:
    return listed(f"{prefix}{i}" for i in numbers)


def conflicting_pairs(writes: Sequence[bool]) -> list[tuple[int, int]]:
    """The pairs of tensors that must not overlap, because at least one of the two is written."""
    return [(a, b) for a, b in itertools.combinations(range(len(writes)), 2) if writes[a] or writes[b]]
