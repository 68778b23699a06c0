"""Chooses the error for a launch whose races could not be ruled out. Only a run may name two threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tilewright.errors import RaceError, compiling
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument
from tilewright.safety.races.report import Collision, Doubt, collision_error, doubt_error
from tilewright.simulator.reference.collisions import find_collision


def race_error(
    program: Program, doubt: Doubt, arguments: Callable[[Argument], Any], scalars: Iterable[str]
) -> RaceError:
    """`scalars` names the integers that the error should quote."""
    integers = ", ".join(f"{name} = {arguments(Argument('scalar', name))}" for name in scalars)
    with compiling(program.location):
        found = find_collision(program, arguments)
    if isinstance(found, Collision):
        return collision_error(program, found, integers)
    return doubt_error(program, doubt, integers, found)
