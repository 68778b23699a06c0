"""Writes the tables of docs/performance.md from the recorded run, and draws docs/speed.svg from it."""

import json
import re
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parent.parent
_RUN = json.loads((_ROOT / "benchmarks/h100.json").read_text())
_PEERS = {"ops": "hand-written", "compile": "torch.compile", "Flash 2": "FlashAttention-2", "Flex": "FlexAttention"}
_CHARTED = {
    "matmul, 8192^3": "matmul, bfloat16",
    "matmul, 8192^3 float8": "matmul, float8",
    "matmul, 4096^3 float32": "matmul, float32",
    "matmul, bias and GELU, 4096^3": "matmul with bias and GELU",
    "attention, 4 x 16 x 4096 x 128": "attention",
    "attention, window of 1024": "attention, sliding window",
    "attention backward, those six, geometric mean": "attention, backward",
    "paged_attention, 4 x 4096 packed queries, pages of 16": "paged prefill, pages of 16",
    "softmax, 32768 x 8192 bfloat16": "softmax",
    "forward passes, 30 widths, geometric mean": "norms and losses at any width",
    "derived backward of rms_norm": "rms_norm, derived backward",
    "derived backward of matmul, bias and GELU, 4096^3, in pieces of (128, 256)": "matmul with GELU, derived backward",
    "derived backward of attention, 4 x 16 x 4096 x 128, causal": "attention, derived backward",
    "training step, 1,000 to 4,096 tokens, compiled": "training step, compiled",
    "moe_prefill": "mixture of experts",
    "paged_prefill_page16": "paged attention",
    "streamk": "stream-K",
    "geometric mean of all 37": "37 workloads, geometric mean",
    "block scan": "block scan",
    "radix sort, 2²⁶ uint32": "radix sort",
    "our tensors": "a launch, on the host",
}


def _peer(figure: dict[str, Any]) -> str:
    return _PEERS.get(figure["peer_name"], figure["peer_name"])


def _number(value: float) -> str:
    return f"{value:.4g}" if value < 9999 else f"{value:.0f}"


def _table(subjects: list[str]) -> str:
    lines, last = ["| | tilewright | Peer | | Ratio |", "|---|---|---|---|---|"], None
    for figure in (figure for figure in _RUN["figures"] if figure["subject"].partition(".")[0] in subjects):
        name, unit = figure["name"].replace("*", r"\*"), figure["unit"].replace("us", "µs")
        ours = "| |" if name == last else f"| {name} | {_number(figure['ours'])} {unit}"
        lines.append(f"{ours} | {_peer(figure)} | {_number(figure['peer'])} {unit} | {figure['ratio']:.2f} |")
        last = name
    return "\n".join(lines)


def with_tables(page: str) -> str:
    """Each table follows a comment that names its benchmarks' files or packages."""
    return re.sub(
        r"(<!-- figures: (.*) -->\n\n)(\|.*\n)*", lambda found: f"{found[1]}{_table(found[2].split())}\n", page
    )


def bars() -> list[tuple[str, float, str]]:
    """Each against its fastest peer."""
    figures = sorted(_RUN["figures"], key=lambda figure: -figure["ratio"])
    hardest = {figure["name"]: figure for figure in figures if figure["peer_name"] != "reference"}
    chosen = [(title, hardest[name]) for name, title in _CHARTED.items()]
    return [(title, figure["ratio"], f"{figure['ratio']:.2f} of {_peer(figure)}") for title, figure in chosen]


def draw(path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    titles, ratios, labels = zip(*bars(), strict=True)
    figure, axes = pyplot.subplots(figsize=(8, 0.45 + 0.25 * len(titles)), layout="constrained")
    axes.barh(titles, ratios, color=["#3b7dbf" if ratio >= 0.95 else "#d9973b" for ratio in ratios])
    for row, (ratio, label) in enumerate(zip(ratios, labels, strict=True)):
        axes.text(max(ratio, 1) + 0.03, row, label, va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, max(ratios) * 1.42), xlabel=f"Speed over the peer's, with every check on ({_RUN['machine']})")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    manual = _ROOT / "docs/performance.md"
    manual.write_text(with_tables(manual.read_text()))
    draw(_ROOT / "docs/speed.svg")
