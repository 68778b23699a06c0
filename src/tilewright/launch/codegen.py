"""Generates the small Python functions on a launch's fast path, where each microsecond shows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from tilewright.frontend.constants import MISSING, constant_key
from tilewright.frontend.guards import Guard
from tilewright.launch.generated import define
from tilewright.launch.signature import Parameter
from tilewright.runtime.recording import CAPTURES, PyTorch
from tilewright.tensors import pytorch


def entry_maker(
    name: str, parameters: Sequence[Parameter], deciding: Collection[str], for_pytorch: bool
) -> Callable[..., Any]:
    """Gives `make(plans, slow)`, which gives the function that users call, and one that only finds its key.

    The function looks its plan up by what is quick to get: geometries, constants, and the scalars that decide checks.
    Whatever is unusual, wrong or new goes to `slow`.
    """
    namespace: dict[str, Any] = {"_tw_key": constant_key, "_tw_int": int, "_tw_float": float, "_tw_bool": bool}
    namespace["_tw_misses"] = (KeyError, AttributeError, *[RuntimeError, TypeError] * for_pytorch)
    namespace["_tw_plain"] = for_pytorch and pytorch.plain_classes()
    positional: list[str] = []
    keywords: list[str] = []
    conversions, key, pointers = [], [], []
    for i, parameter in enumerate(parameters):
        x, kind = parameter.name, parameter.kind
        namespace[f"_tw_default{i}"] = parameter.default
        (keywords if parameter.keyword_only else positional).append(f"{x}=_tw_default{i}, ")
        if parameter.scalar is not None:
            namespace[f"_tw_convert{i}"] = parameter.convert
            unusual = "True" if kind == "typed" else f"{x}.__class__ is not _tw_{kind}"
            unusual += f" or not {-(2**63)} <= {x} < {2**63}" * (kind == "int")
            conversions.append(f"if {unusual}: {x} = _tw_convert{i}({x})")
        if parameter.is_tensor and for_pytorch:
            own = _pytorch_key(f"{x}._array" if kind == "out" else x, pointer := f"_tw_pointer{i}")
            key.append(f"{x}.shape, {own}" if kind == "out" else f"({pointer} := None) if {x} is None else ({own})")
            pointers.append(f"{pointer}, ")
        elif parameter.is_tensor:
            key.append(f"{x}._cut" if kind == "out" else f"None if {x} is None else {x}._geometry")
        elif kind == "const":
            key.append(f"{x} if {x}.__class__ is _tw_int else _tw_key({x})")
        elif x in deciding:
            key.append(x)
    everything = "".join(f"{parameter.name}, " for parameter in parameters)
    joined = "".join(f"{part}, " for part in key)
    return define(name, [
        "def make(_tw_plans, _tw_slow):",
        f"    def launch({''.join(positional)}*_tw_extra, {''.join(keywords)}**_tw_unknown):",
        "        try:",
        *(f"            {line}" for line in conversions),
        f"            _tw_run = _tw_plans[({joined})]",
        "        except _tw_misses:",
        "            _tw_run = None",
        f"        if _tw_run is None or _tw_extra or _tw_unknown or _tw_run({everything}{''.join(pointers)}):",
        f"            _tw_slow([{everything}], _tw_extra, _tw_unknown)",
        f"    return launch, lambda {everything}: ({joined})",
    ], namespace)  # fmt: skip


def run_maker(
    name: str, kinds: Sequence[str], guards: Sequence[Guard], is_current: Callable[[], bool], for_pytorch: bool
) -> Any:
    """Gives `make(plan, ...)`, which gives the function that runs a plan, or returns True if it cannot serve.

    `kinds` has, for each parameter, "in", "out", "atomic", "scalar", "const", or "absent" for an input that is None.
    The function takes their values. For PyTorch it takes the tensors' pointers too, and otherwise whether the plan is
    so new that its guards need no check.
    """
    namespace: dict[str, Any] = {"MISSING": MISSING, "is_current": is_current, "CAPTURES": CAPTURES}
    unchanged = ["True"]
    for i, guard in enumerate(guards):
        namespace |= {f"holder{i}": guard.holder, f"seen{i}": guard.seen, f"holds{i}": guard.holds}
        unchanged.append(f"(holder{i}{guard.lookup} is seen{i} or holds{i}())" if guard.lookup else f"holds{i}()")
    tensors = [i for i, kind in enumerate(kinds) if kind in ("in", "out", "atomic")]
    outputs = [i for i in tensors if kinds[i] != "in"]
    pairs = conflicting_pairs([i in outputs for i in tensors])
    sent = _listed("p", tensors) + _listed("a", (i for i, kind in enumerate(kinds) if kind == "scalar"))
    pointers = _listed("p", (i for i, kind in enumerate(kinds) if i in tensors or kind == "absent"))
    before, issue = (_issue_for_pytorch if for_pytorch else _issue)(tensors, outputs, sent, namespace)
    return define(name, [
        "def make(plan, device, watched, limits):",
        "    fire, lock, current_queue, ordinal = plan.fire, device.lock, device.queue.get, device.dlpack_id[1]",
        "    log, unseen = device.watch.log, device.watch.unseen",
        *(f"    low{n}, high{n} = limits[{n}]" for n in range(len(pairs))),
        *(f"    size{i}, end{i} = plan.regions[{n}].itemsize, plan.bounds[{n}][1]" for n, i in enumerate(tensors)),
        f"    def run({_listed('a', range(len(kinds)))}{pointers if for_pytorch else ''}is_new=False):",
        "        try:",
        f"            same = {' and '.join(unchanged)}",
        "        except Exception:",
        "            same = False",
        "        if not (same or is_new or is_current()): return True",
        *(f"        a{i} = a{i}.{'_array' if for_pytorch else '_tensor'}" for i in outputs if kinds[i] == "out"),
        *(f"        {line}" for line in before),
        *(
            f"        if low{n} < p{tensors[a]} - p{tensors[b]} < high{n}: "
            f"plan.refuse_overlap({a}, {b}, p{tensors[a]} - p{tensors[b]})"
            for n, (a, b) in enumerate(pairs)
        ),
        *(f"        {line}" for line in issue),
        "    return run",
    ], namespace)  # fmt: skip


def _issue(tensors: list[int], outputs: list[int], sent: str, namespace: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The lines before the test for overlaps, and those after it."""
    namespace["PyTorch"] = PyTorch
    ready = [f"s{i}.{'writable' if i in outputs else 'readable'}_on is queue" for i in tensors]
    ready += ["not (watched or log or unseen or CAPTURES)"]
    ready += ["not (PyTorch.current_stream(ordinal) and PyTorch.is_capturing())"]
    storages = f"({_listed('s', tensors)})"
    return [f"p{i}, s{i} = a{i}._pointer, a{i}._storage" for i in tensors], [
        "queue = current_queue()",
        "with lock:",
        f"    if {' and '.join(ready)}:",
        f"        if {' or '.join(f's{i}.lender' for i in tensors) or False}: plan.admit({storages})",
        f"        return fire(queue.handle, 0, {sent})",
        f"    plan.run(queue, {storages}, ({sent}))",
    ]


def _issue_for_pytorch(
    tensors: list[int], outputs: list[int], sent: str, namespace: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """Whatever is doubtful is left to the slow path, which decides."""
    namespace |= {
        "stream_of": pytorch.current_stream(),
        "keep_for": pytorch.keep_for,
        "written": pytorch.mark_written(),
    }
    namespace |= {"modes": pytorch.dispatch_modes(), "forward": pytorch.forward_mode()}
    covered = (f"p{i} and a{i}.storage_offset() * size{i} + end{i} <= a{i}.untyped_storage().nbytes()" for i in tensors)
    return [
        "if modes._is_in_torch_dispatch_mode or forward._current_level >= 0: return True",
        f"if not ({' and '.join(covered)}): return True",
    ], [
        "stream = stream_of(ordinal)",
        # PyTorch orders its own memory, unless one of our tensors is the same memory and may be on another stream.
        "if CAPTURES or ((stream or device.has_streams) and device.imports.visible): return True",
        f"if stream: keep_for(stream, ({_listed('a', tensors)}))",
        "with lock:",
        f"    if watched or unseen or log: plan.run(device.foreign_queue(stream), (), ({sent}))",
        f"    else: fire(stream, 0, {sent})",
        f"written(({_listed('a', outputs)}))",
    ]


def _listed(prefix: str, numbers: Iterable[int]) -> str:
    return "".join(f"{prefix}{i}, " for i in numbers)


def _pytorch_key(x: str, pointer: str) -> str:
    shape = f"_tw_plain[{x}.__class__] and {x}.shape"
    strides = f"{x}.is_contiguous() or {x}.stride()"
    return f"{shape}, {strides}, {x}.dtype, {x}.get_device(), ({pointer} := {x}.data_ptr()) & 15, {x}.is_neg()"


def conflicting_pairs(writes: Sequence[bool]) -> list[tuple[int, int]]:
    return [(a, b) for a, b in itertools.combinations(range(len(writes)), 2) if writes[a] or writes[b]]
