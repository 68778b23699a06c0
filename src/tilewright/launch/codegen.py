"""Generates the small Python functions on a launch's fast path, where each microsecond shows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from tilewright.frontend.constants import MISSING, constant_key
from tilewright.frontend.guards import Guard
from tilewright.launch.signature import Parameter
from tilewright.runtime.recording import CAPTURES
from tilewright.tensors import pytorch


def define(name: str, lines: Sequence[str], namespace: dict[str, Any]) -> Any:
    exec(compile("\n".join(lines), f"<tilewright {name}>", "exec"), namespace)
    return namespace["make"]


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
    conversions, key = [], []
    for i, parameter in enumerate(parameters):
        x, kind = parameter.name, parameter.kind
        namespace[f"_tw_default{i}"] = parameter.default
        (keywords if parameter.keyword_only else positional).append(f"{x}=_tw_default{i}, ")
        if parameter.scalar is not None:
            namespace[f"_tw_convert{i}"] = parameter.convert
            unusual = "True" if kind == "typed" else f"{x}.__class__ is not _tw_{kind}"
            unusual += f" or not {-(2**63)} <= {x} < {2**63}" * (kind == "int")
            conversions.append(f"if {unusual}: {x} = _tw_convert{i}({x})")
        key += {
            "out": [f"{x}.shape, " + _pytorch_key(f"{x}._array") if for_pytorch else f"{x}._cut"],
            "in": [f"None if {x} is None else " + (f"({_pytorch_key(x)})" if for_pytorch else f"{x}._geometry")],
            "atomic": [f"({_pytorch_key(x)})" if for_pytorch else f"{x}._geometry"],
            "const": [f"{x} if {x}.__class__ is _tw_int else _tw_key({x})"],
        }.get(kind, [x] * (x in deciding))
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
        f"        if _tw_run is None or _tw_extra or _tw_unknown or _tw_run({everything}):",
        f"            _tw_slow([{everything}], _tw_extra, _tw_unknown)",
        f"    return launch, lambda {everything}: ({joined})",
    ], namespace)  # fmt: skip


def run_maker(
    name: str, kinds: Sequence[str], guards: Sequence[Guard], is_current: Callable[[], bool], for_pytorch: bool
) -> Any:
    """Gives `make(plan, fire, ...)`, which gives the function that runs a plan, or returns True if it is out of date.

    `kinds` has, for each parameter, "in", "out", "atomic", "scalar", or "" for a constant.
    """
    namespace: dict[str, Any] = {"MISSING": MISSING, "is_current": is_current}
    unchanged = ["True"]
    for i, guard in enumerate(guards):
        namespace |= {f"holder{i}": guard.holder, f"seen{i}": guard.seen, f"holds{i}": guard.holds}
        unchanged.append(f"(holder{i}{guard.lookup} is seen{i} or holds{i}())" if guard.lookup else f"holds{i}()")
    tensors = [i for i, kind in enumerate(kinds) if kind in ("in", "out", "atomic")]
    pairs = conflicting_pairs([kinds[i] != "in" for i in tensors])
    sent = "".join([*(f"p{i}, " for i in tensors), *(f"a{i}, " for i, kind in enumerate(kinds) if kind == "scalar")])
    outputs = [i for i in tensors if kinds[i] != "in"]
    namespace["CAPTURES"] = CAPTURES
    if for_pytorch:
        namespace |= {
            "stream_of": pytorch.current_stream(),
            "keep_for": pytorch.keep_for,
            "written": pytorch.mark_written(),
        }
        # PyTorch orders its own memory, unless one of our tensors is the same memory and may be on another stream.
        issue = [
            "stream = stream_of(ordinal)",
            "if CAPTURES or ((stream or device.has_streams) and device.imports.visible): return True",
            f"if stream: keep_for(stream, ({_listed('a', tensors)}))",
            "with lock:",
            f"    if watched or unseen or log: plan.run(device.foreign_queue(stream), (), ({sent}))",
            f"    else: fire(stream, 0, {sent})",
            f"written(({_listed('a', outputs)}))",
        ]
    else:
        ready = [f"a{i}._storage.{'writable' if i in outputs else 'readable'}_on is queue" for i in tensors]
        issue = [
            "queue = current_queue()",
            "with lock:",
            f"    if {' and '.join([*ready, 'not (watched or log or unseen or CAPTURES)'])}:",
            f"        return fire(queue.handle, 0, {sent})",
            f"    plan.run(queue, [{''.join(f'a{i}._storage, ' for i in tensors)}], ({sent}))",
        ]
    return define(name, [
        "def make(plan, device, watched, limits):",
        "    fire, lock, current_queue, ordinal = plan.fire, device.lock, device.queue.get, device.dlpack_id[1]",
        "    log, unseen = device.watch.log, device.watch.unseen",
        *(f"    low{n}, high{n} = limits[{n}]" for n in range(len(pairs))),
        f"    def run({_listed('a', range(len(kinds)))}is_new=False):",
        "        try:",
        f"            same = {' and '.join(unchanged)}",
        "        except Exception:",
        "            same = False",
        "        if not (same or is_new or is_current()): return True",
        *(f"        a{i} = a{i}.{'_array' if for_pytorch else '_tensor'}" for i in outputs if kinds[i] == "out"),
        *(f"        p{i} = a{i}.{'data_ptr()' if for_pytorch else '_pointer'}" for i in tensors),
        *(
            f"        if low{n} < p{tensors[a]} - p{tensors[b]} < high{n}: "
            f"plan.refuse_overlap({a}, {b}, p{tensors[a]} - p{tensors[b]})"
            for n, (a, b) in enumerate(pairs)
        ),
        *(f"        {line}" for line in issue),
        "    return run",
    ], namespace)  # fmt: skip


def _listed(prefix: str, numbers: Iterable[int]) -> str:
    return "".join(f"{prefix}{i}, " for i in numbers)


def _pytorch_key(x: str) -> str:
    shape = f"_tw_plain[{x}.__class__] and {x}.shape"
    strides = f"{x}.is_contiguous() or {x}.stride()"
    return f"{shape}, {strides}, {x}.dtype, {x}.get_device(), {x}.data_ptr() & 15, {x}.is_neg()"


def conflicting_pairs(writes: Sequence[bool]) -> list[tuple[int, int]]:
    return [(a, b) for a, b in itertools.combinations(range(len(writes)), 2) if writes[a] or writes[b]]
