"""Plans a launch: everything about it that follows from its arguments' geometry.

`plan_for` also runs on symbols, which is how `rules` finds the other launches that it would treat alike.
"""

from __future__ import annotations

from tilewright.launch.call import Call
from tilewright.launch.definition import Definition
from tilewright.launch.forms import Form
from tilewright.launch.runner import Passing, conflicting_pairs
from tilewright.launch.specialisation import Plan, Specialisation
from tilewright.launch.symbols import TooSpecificError, pinned
from tilewright.launch.targets import destination_of
from tilewright.safety.bounds.verdict import Verdict


def plan_for(definition: Definition, call: Call, passing: Passing) -> Plan:
    """Raises any fault that this launch is sure to meet. `passing` says how its arguments are given."""
    form = definition.form_for(call)
    call.refuse_unwritable()
    destination = destination_of(call.device)  # a bad TILEWRIGHT_TARGET is an error on the simulator too
    verdict = _judge(form, call) if call.pieces else None  # an empty grid runs nothing
    specialisation, split = Specialisation.choose(form, verdict, call, destination)
    geometries = list(call.geometries.values())
    limits = []
    for i, j in conflicting_pairs([access.writes for access in specialisation.effects.accesses]):
        a, b = geometries[i], geometries[j]
        limits += [b.low - a.high, b.high - a.low]
    plan = Plan()
    plan.specialisation = specialisation
    plan.run = specialisation.runner(passing)
    plan.numbers = (specialisation.bind(call, split), *limits, *(geometry.high for geometry in geometries))
    plan.sizes = (call.grid, split, *((geometry.shape, geometry.strides) for geometry in geometries))
    plan.work = None
    return plan


def _judge(form: Form, call: Call) -> Verdict:
    """Find which checks are left to the device, and raise a fault that this launch is sure to meet."""
    analysis = form.analysis
    verdict = analysis.judge(call.argument, call.any_argument, pinned)
    if call.is_symbolic:
        if not analysis.bounds.rules_out_certain_fault(verdict, call.argument, call.grid):
            raise TooSpecificError
        return verdict
    error = analysis.certain_fault(verdict, call.argument, call.grid)
    if error is None:
        return verdict
    # An assert's message may show scalars that decide nothing, so look again with all of them.
    detailed = analysis.certain_fault(verdict, call.any_argument, call.grid)
    raise error if detailed is None else detailed
