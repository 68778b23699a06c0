"""The emitters cover their levels of IR."""

from tilewright.backends.cuda.emit.threads import ThreadEmitter
from tilewright.backends.cuda.emit.tiles import TileEmitter
from tilewright.ir.core import OPERATIONS, Level


def handled_by(cls):
    return {name.removeprefix("on_") for name in dir(cls) if name.startswith("on_")}


def test_the_tile_emitter_s_handlers_are_those_of_scheduled_ir():
    scheduled = {kind for kind, cls in OPERATIONS.items() if Level.SCHEDULED in cls.level}
    assert handled_by(TileEmitter) == scheduled - {"role"}  # each role gets an emitter of its own


def test_the_thread_emitter_handles_what_no_later_level_has():
    only_in_tile_ir = {kind for kind, cls in OPERATIONS.items() if cls.level is Level.TILE}
    removed_earlier = {"agree", "stepped"}  # by the proofs
    assert only_in_tile_ir - handled_by(ThreadEmitter) == removed_earlier | {"dot"}
    assert handled_by(ThreadEmitter) <= OPERATIONS.keys()
