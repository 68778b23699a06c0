"""The paths that a launch takes to its plan.

1. A launch like an earlier one finds its plan by its key.
2. One with new sizes or integers gets a plan from a rule of its family, if it meets that rule's conditions.
3. Any other is analysed, which is how a fault of its shapes is found. From a family's second on, that adds a rule.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.frontend.constants import MISSING
from tilewright.launch.call import Call
from tilewright.launch.definition import Definition
from tilewright.launch.entry import MISSES
from tilewright.launch.memo import admissions, remember
from tilewright.launch.options import Options
from tilewright.launch.plan import plan_for
from tilewright.launch.rules import Rule, derive_rule
from tilewright.launch.runner import Passed, Passing
from tilewright.launch.specialisation import Plan
from tilewright.launch.symbols import TooSpecificError
from tilewright.tensors import foreign, pytorch, taping
from tilewright.tensors.geometry import Shape

_MAX_DISPATCHERS = 256  # of a kernel
_MAX_PLANS = 1024
_MAX_FAMILIES = 256
_MAX_RULES = 64  # of a family
_MAX_FAILURES = 4  # to derive a rule, after which a family stops trying


class MayFailError(Exception):
    """A launch under the `cautious` option has a check that only running it would settle."""


class _Family:
    def __init__(self, name: Any) -> None:
        self.name = name
        self.rules: tuple[Rule, ...] = ()  # those that were used lately come first
        self.failures = 0


class Dispatcher:
    """The plans of one kernel under one set of options, for any `grid` option."""

    def __init__(self, definition: Definition, options: Options) -> None:
        self.definition, self.options = definition, options
        self._family_of = definition.entries.family_of
        self._plans: dict[Any, Plan] = {}
        self._keys: collections.deque[Any] = collections.deque()  # of the plans, oldest first
        self._admissions = admissions()
        self._families: dict[Any, _Family] = {}
        self._last_family = _Family(None)
        self._entries_with_tables: dict[Any, Callable[..., None]] = {}

    @staticmethod
    def of(definition: Definition, options: Options) -> Dispatcher:
        options = options._replace(grid=None)
        with definition.lock:
            known = definition.dispatchers.get(options)
            return known or remember(definition.dispatchers, options, Dispatcher(definition, options), _MAX_DISPATCHERS)

    def entry(self, grid: Shape | None) -> Callable[..., None]:
        return self.definition.entries.make(self._plans, self._derived, self._launch_slowly, grid)

    def _derived(self, key: Any) -> Plan | None:
        name, family = self._family_of(key), self._last_family
        if family.name != name:  # which is quicker than hashing it
            if name not in self._families:
                return None
            self._last_family = family = self._families[name]
        rules = family.rules
        for rule in rules:
            if plan := rule(key):
                if rule is not rules[0] and rule is not rules[1]:
                    at = rules.index(rule)
                    family.rules = (rule, *rules[:at], *rules[at + 1 :])
                # A full table takes few more. Most would never be used again, and would push out those that are.
                if len(self._keys) < _MAX_PLANS or next(self._admissions):
                    self._keep(key, plan)
                return plan
        return None

    def _keep(self, key: Any, plan: Plan) -> None:
        """One plan goes for each that comes, so memory stays flat and the garbage collector has no cause to run."""
        self._keys.append(key)
        self._plans[key] = plan
        if len(self._keys) > _MAX_PLANS:
            self._plans.pop(self._keys.popleft(), None)

    def _launch_slowly(
        self, grid: Shape | None, values: list[Any], extra: tuple[Any, ...], unknown: dict[str, Any]
    ) -> None:
        """Serve a launch that is the first of its kind, is wrong, has splits or rows, or has unusual arrays."""
        definition = self.definition
        taping.spoil()
        if extra or unknown or id(MISSING) in map(id, values):
            raise definition.refuse_arguments(values, extra, unknown)
        if pytorch.TRACING.get():
            return
        if (interceptor := pytorch.interceptor()) and interceptor.launch(definition, self.options, grid, values):
            return
        serving, values = definition.with_tables(definition.adapted(values))
        if serving is not definition:
            (self._entries_with_tables.get((serving, grid)) or self._entry_with_tables(serving, grid))(*values)
            return
        values = definition.converted(values)
        with foreign.on_their_stream(map(foreign.whole, values)):
            self.launch(grid, values)

    def _entry_with_tables(self, serving: Definition, grid: Shape | None) -> Callable[..., None]:
        entry = Dispatcher.of(serving, self.options).entry(grid)
        return remember(self._entries_with_tables, (serving, grid), entry, _MAX_DISPATCHERS)

    def launch(self, grid: Shape | None, values: list[Any]) -> Plan:
        """Launch on converted values, and leave a plan for the next call like this one."""
        ours = self.definition.borrowed(values)
        plan = self._known_plan(grid, values, ours)
        passing = self._passing(ours)
        if plan is None or plan.specialisation.runner(passing)(plan, *ours):
            plan = self._analysed(grid, values, ours)
            plan.specialisation.runner(passing)(plan, *ours, is_new=True)
        return plan

    def plan(self, grid: Shape | None, values: list[Any]) -> Plan:
        """Plan a launch on converted values, without running it."""
        ours = self.definition.borrowed(values)
        plan = self._known_plan(grid, values, ours)
        return plan if plan and plan.specialisation.form.is_current() else self._analysed(grid, values, ours)

    def plan_ahead(self, values: list[Any], fixed: set[str]) -> tuple[Plan, Callable[..., Any]]:
        """Plan a launch of a `LaunchSequence`, which assumes the values of only the `fixed` scalars.

        The function that runs it takes outputs that are not cut, and none of the constants, which must come last.
        """
        parameters = self.definition.parameters
        given = zip(parameters, self._passing(values), strict=True)
        passing = tuple(Passed.UNCUT if p.kind == "out" else passed for p, passed in given if p.kind != "const")
        # The tables and the rules serve only if no other scalar could decide a check.
        if all(p.name in fixed or p.scalar is None or p.scalar.dtype.is_float for p in parameters):
            plan = self.plan(None, values)
        else:
            call = Call(self.definition.name, parameters, values, self.options)
            call.keep_scalars(fixed)
            with self.definition.lock:
                plan = plan_for(self.definition, call, passing)
        return plan, plan.specialisation.runner(passing)

    def _keyed(self, grid: Shape | None, values: list[Any], ours: list[Any]) -> tuple[Any, list[Any]]:
        """Return the key, and the values that it describes: those given, or else our views of them."""
        key_of = self.definition.entries.key_of
        with contextlib.suppress(*MISSES):
            return key_of(grid, *values), values
        return key_of(grid, *ours), ours

    def _known_plan(self, grid: Shape | None, values: list[Any], ours: list[Any]) -> Plan | None:
        with contextlib.suppress(*MISSES):  # `Call` names an argument of the wrong kind
            key, _ = self._keyed(grid, values, ours)
            return self._plans.get(key) or self._derived(key)
        return None

    def _analysed(self, grid: Shape | None, values: list[Any], ours: list[Any]) -> Plan:
        definition, options = self.definition, self.options._replace(grid=grid)
        with definition.lock:
            call = Call(definition.name, definition.parameters, ours, options)
            definition.form_for(call)  # first, since it may add scalars to the keys
            key, keyed = self._keyed(grid, values, ours)
            passing = self._passing(keyed)
            plan = plan_for(definition, call, passing)
            plan.as_work()  # an emulated device compiles only now
            if options.cautious and plan.specialisation.may_fail_by_shape:
                raise MayFailError
            self._keep(key, plan)
            self._add_rule(key, lambda: derive_rule(definition, options, key, ours, passing))
        return plan

    def _add_rule(self, key: Any, derive: Callable[[], Rule]) -> None:
        """Most kernels only ever see one shape, and so should not pay for a rule."""
        family = self._families.get(name := self._family_of(key))
        if family is None:
            self._last_family = remember(self._families, name, _Family(name), _MAX_FAMILIES)
        elif family.failures < _MAX_FAILURES:
            try:
                family.rules = (derive(), *family.rules[: _MAX_RULES - 1])
            except TooSpecificError:
                family.failures += 1

    def _passing(self, values: Sequence[Any]) -> Passing:
        passing = []
        for parameter, value in zip(self.definition.parameters, values, strict=True):
            if not parameter.is_tensor:
                passing.append(Passed.SCALAR if parameter.scalar else Passed.CONSTANT)
            elif value is None:
                passing.append(Passed.ABSENT)
            else:
                passing.append(Passed.PYTORCHS if pytorch.is_tensor(foreign.whole(value)) else Passed.OURS)
        return tuple(passing)
