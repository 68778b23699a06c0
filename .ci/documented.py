"""Runs the manual's commands as a new user would: each with only its own extras, at their newest versions.

It fails if the manual has a command that is not listed here, or the reverse.
"""

import argparse
import os
import re
import shlex
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from newcomer import ROOT, Failure, Newcomer


class Step(NamedTuple):
    documented: str | None  # as the manual has it; a last * stands for any arguments
    shows: str = ""  # a pattern that the output must contain
    run: str = "{}"  # what is run, where {} is the documented command
    page: str | None = None  # for a server, the page that counts as its output


def install(documented: str) -> Step:
    return Step(documented, run="uv {}")  # much quicker than pip itself


def also(command: str, shows: str = "") -> Step:
    """What the manual says in words."""
    return Step(None, shows, command)


def manual(documented: str) -> Step:
    return Step(documented, "cut into a grid of tiles", page="reference/")


# Every test is collected, and those that look for an optional library are run.
OPTIONAL = "test_docs or test_typing or test_torch or test_models or language_model or test_foreign or test_dlpack"
# pip finds the build of PyTorch that the main tests use, which uv may not. .ci/run has left it in this folder.
WHEELS = shlex.quote(str(ROOT / "build/wheels"))
TORCH = (
    f'"$OUTER_PYTHON" -m pip download --no-deps --dest {WHEELS}'
    """ torch=="$("$OUTER_PYTHON" -c 'from importlib.metadata import version; print(version("torch"))')" """
    f"&& uv pip install -e . {WHEELS}/torch-*.whl"
)
# This reads only what the wheels declare, and downloads none.
RESOLVE = "echo {} | uv pip compile pyproject.toml - --python-platform x86_64-manylinux_2_28 --no-annotate"
OLDEST = "--resolution lowest-direct"
WITH_CUDA_12 = (
    "tests/runtime/test_bindings.py tests/cuda/test_records.py tests/test_thread_examples.py"
    " -k 'test_bindings or test_records or own_result and sm_90a'"
)
COMMIT = "git init --quiet && git add . && git -c user.name=ci -c user.email=ci@example.com commit --quiet -m clone"
NONE_SKIPPED = r"\d+ passed(, \d+ deselected)? in"
EVIDENCE = "PYTHONPATH=src:tests "

SETUPS = {  # the longest first
    "torch": [
        also(TORCH),
        install("pip install transformers"),
        Step("python -m examples.train", r"\n +1 .*\nthe losses differ", "{} --steps 2"),
        Step("python -m generated.differentiable *", "'summed'", EVIDENCE + "{} windows 0 3"),
        also('uv pip install -e ".[test]"'),
        Step("pytest tests/test_public_names.py --update-records", " passed"),
    ],
    "pip": [
        install("pip install ."),
        # The wheel must work away from the checkout.
        Step("tilewright doctor", "(?s)NVRTC 13.*a kernel runs", "cd .. && {}"),
        Step("tilewright demo", "matches NumPy", "cd .. && {}"),
        Step("python -m tilewright", "entries", "{} cache show"),
        also("tilewright cache clear", "removed"),
        Step("python benchmarks/run.py *", "bitonic sort", "python benchmarks/run.py proof --json figures.json"),
        Step("python -m generated.comparison *", "'ran'", EVIDENCE + "{} 0 4 sm_90a sm_80 all-checks"),
        Step("python -m generated.products *", "'ran'", EVIDENCE + "{} 9 11 sm_90a sm_80"),
        Step("python -m generated.elements *", "'moved'", EVIDENCE + "{} 0 2 cpu sm_90a"),
        Step("python -m generated.formulas *", "'agreed'", EVIDENCE + "{} 0 2 cpu sm_90a"),
        Step("python -m generated.launches *", "'admitted'", EVIDENCE + "{} 1 2"),
        Step("python -m generated.races *", "'accepted", EVIDENCE + "{} 9 15"),
        Step("python -m generated.irregular *", "'ran'|faulted'", EVIDENCE + "{} 0 2 sm_90a"),
        Step("python -m generated.mutants *", "'refused'", EVIDENCE + "{} 0 10"),
        Step(
            "python -m generated.planted", r"(?s)\A(?!.*MISSED).*: \d+", EVIDENCE + "{} narrow"
        ),  # the tests plant all
    ],
    "cuda": [
        # A build for the CPU would resolve with anything, so each must bring its own CUDA's packages.
        Step("pip install . torch==2.10.0", r"(?s)cuda-bindings==12\..*nvrtc-cu12==", RESOLVE.format("torch==2.10.0")),
        also(RESOLVE.format("torch==2.13.0"), r"(?s)cuda-bindings==13\..*nvidia-cudnn-cu13=="),
        also('uv pip install -e ".[test]"'),
        Step('pip install "cuda-bindings>=12.9.4,<13" "nvidia-cuda-nvrtc-cu12>=12.8"', run=f"uv {{}} {OLDEST}"),
        also("uv pip uninstall nvidia-cuda-nvrtc && tilewright doctor", r"(?s)cuda-bindings 12\.9\.4.*NVRTC 12\.8,"),
        # Its counts of registers may differ from the records, but a spill or a serialised wgmma still fails.
        also(f"pytest --update-records {WITH_CUDA_12}", NONE_SKIPPED),
    ],
    "llm": [
        install('pip install -e ".[llm]"'),
        Step('python -m examples.llm "Once upon a time"', r"Once upon a time\W+\w", "{} --tokens 3"),
        # In the main tests, `transformers` holds `tokenizers` back.
        also('uv pip install -e ".[llm,test]"'),
        also("pytest tests/language_model -m 'not gpu' -k 'not transformers'", NONE_SKIPPED),
    ],
    "uv-test": [Step("uv run --extra test pytest -n auto --dist worksteal", " passed", f"{{}} -k '{OPTIONAL}'")],
    "pip-test": [
        install('pip install -e ".[test]"'),
        Step("python examples/demo.py", "attention.*matches NumPy"),
        Step("pytest -n auto", " passed", "{} tests/ir"),
    ],
    "charts": [
        also('uv pip install ".[charts]"'),
        Step("python benchmarks/report.py", ">radix sort<", "rm docs/speed.svg && {} && cat docs/speed.svg"),
    ],
    "uv": [Step("uv run examples/demo.py", "attention.*matches NumPy")],
    "uv-docs": [manual("uv run --extra docs mkdocs serve")],
    "pip-docs": [install('pip install ".[docs]"'), manual("mkdocs serve")],
    "lint": [also('uv pip install -e ".[lint]"'), Step("lint-imports", " 0 broken")],
    "git": [
        also(COMMIT),
        Step("pip install git+URL", run='uv pip install "git+file://$PWD"'),
        also("cd .. && tilewright doctor", "a kernel runs"),
    ],
}
NEED_A_GPU = ["tests/sanitize.sh", "tests/sanitize.sh *", "compute-sanitizer *"]
ONLY_MENTIONED = ["python -c", "tilewright"]
PROGRAMS = r"uvx?|pip|python3?|pytest|tilewright|mkdocs|ruff|lint-imports|compute-sanitizer|\S+\.sh"


def documented_commands() -> set[str]:
    found = set()
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text(encoding="utf-8")
        for block in re.findall(r"(?ms)^```(?:sh|bash)\n(.*?)^```$", text):
            found |= {line.partition(" #")[0].strip() for line in block.splitlines()} - {""}
        spans = (" ".join(span.split()) for span in re.findall("`([^`]+)`", re.sub(r"(?ms)^```.*?^```$", "", text)))
        found |= {span for span in spans if re.match(rf"(\w+=\S+ )*({PROGRAMS})( |$)", span)}
    return found


def drift() -> list[str]:
    def matches(entry: str, command: str) -> bool:
        return command.startswith(entry[:-1]) if entry.endswith("*") else command == entry

    commands = sorted(documented_commands())
    listed = [step.documented for steps in SETUPS.values() for step in steps if step.documented]
    known = [*listed, *NEED_A_GPU, *ONLY_MENTIONED]
    new = [command for command in commands if not any(matches(entry, command) for entry in known)]
    gone = [entry for entry in listed if not any(matches(entry, command) for command in commands)]
    return [
        *(f"the manual has `{command}`, but .ci/documented.py does not run it" for command in new),
        *(f".ci/documented.py runs `{entry}`, but the manual does not have it" for entry in gone),
    ]


def passes(name: str) -> bool:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        try:
            user = Newcomer(Path(home))
            for step in SETUPS[name]:
                command = step.run.replace("{}", (step.documented or "").removesuffix(" *"))
                output = user.serve(command, step.page) if step.page else user.run(command)
                if not re.search(step.shows, output):
                    raise Failure(f"`{command}` did not show /{step.shows}/:\n{output}")
        except Failure as failure:
            print(f"{name}: FAILED: {failure}", flush=True)
            return False
    print(f"{name}: passed in {time.monotonic() - start:.0f} s", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"among {', '.join(SETUPS)}; all by default")
    names = parser.parse_args().names or SETUPS
    if unknown := set(names) - set(SETUPS):
        parser.error(f"there is no setup {', '.join(unknown)}")
    if problems := drift():
        sys.exit("\n".join(problems))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(passes, names))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
