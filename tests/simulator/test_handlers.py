"""Each simulator runs every operation of its level of IR, and has no handler for any other."""

import pytest

from tilewright.ir.core import OPERATIONS, Level
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.evaluate import EVALUATORS
from tilewright.ir.ops.groups import Agree
from tilewright.ir.ops.values import Apply
from tilewright.simulator.control_flow import ControlFlowGraph
from tilewright.simulator.machine.run import Warp
from tilewright.simulator.reference.blocks import Blocks

SIMULATORS = [pytest.param(Blocks, Level.TILE, id="reference"), pytest.param(Warp, Level.THREAD, id="machine")]


def kinds_at(level):
    """The kinds that a simulator may meet. An `Apply` goes by its function's name, and the proofs remove `Agree`."""
    kinds = {kind for kind, cls in OPERATIONS.items() if level in cls.level and cls not in (Apply, Agree)}
    return kinds | ELEMENTWISE.keys()


def handled_by(cls):
    return {name.removeprefix("on_") for name in dir(cls) if name.startswith("on_")}


@pytest.mark.parametrize(("simulator", "level"), SIMULATORS)
def test_every_operation_has_a_handler(simulator, level):
    assert kinds_at(level) - EVALUATORS.keys() - handled_by(ControlFlowGraph) - handled_by(simulator) == set()


@pytest.mark.parametrize(("simulator", "level"), SIMULATORS)
def test_every_handler_can_be_reached(simulator, level):
    dispatched = kinds_at(level) - EVALUATORS.keys() - handled_by(ControlFlowGraph)
    assert handled_by(simulator) - dispatched == set()
