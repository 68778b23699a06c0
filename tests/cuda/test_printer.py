"""The CUDA printer covers thread IR exactly."""

import pytest

from tilewright.backends.cuda.codegen.printer import make_context
from tilewright.ir.core import OPERATIONS, Level, Region
from tilewright.ir.program import Program
from tilewright.ir.threads import WARP, ThreadProgram


@pytest.mark.parametrize("threads", [(), (WARP,)], ids=["tile kernel", "thread kernel"])
def test_the_handlers_are_those_of_thread_ir(threads):
    program = Program("empty", {}, 1, Region(), threads=threads)
    handlers = make_context(ThreadProgram(program, WARP, shared_bytes=0)).handlers
    assert handlers.keys() == {cls for cls in OPERATIONS.values() if Level.THREAD in cls.level}
