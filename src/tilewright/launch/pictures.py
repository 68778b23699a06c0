"""Draws how an output is cut into pieces."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tilewright.ir.roots import Root

_MAX_STRIPS = 5
_WIDTH, _HEIGHT = 96, 44  # of a whole piece, in pixels
_MARGIN = 64  # for the row labels


class _Strip(NamedTuple):
    """A row or a column of pieces. One with no `number` stands for those that are left out."""

    number: int | None
    extent: str
    share: float = 1  # of a whole piece


def _strips(length: int, size: int | None) -> list[_Strip]:
    if size is None:
        size = length
    count = -(-length // size)
    shown = range(count) if count <= _MAX_STRIPS else [0, 1, None, count - 1]
    strips = []
    for number in shown:
        if number is None:
            strips.append(_Strip(None, "..."))
        else:
            extent = min(size, length - number * size)
            strips.append(_Strip(number, str(extent), extent / size))
    return strips


class Picture:
    """A drawing of the last two axes that are cut. A cell has its piece's index, with `*` along the other axes."""

    def __init__(self, root: Root, shape: tuple[int, ...]) -> None:
        assert root.piece is not None
        shape, piece = shape[: root.visible_ndim], root.piece[: root.visible_ndim]
        self.title = f"`{root.name}`, {shape}, in pieces of {piece}"
        if root.rows:
            self.title += " of the chosen rows"
        if root.splits:
            self.title += ", which start afresh at each split"
        self._is_cut = [size is not None and size < length for length, size in zip(shape, piece, strict=True)]
        first = 1 if root.splits or root.rows else 0  # only the device knows where those pieces lie
        drawable = range(first, len(shape)) if all(shape) else ()
        cut_axes_last = sorted(drawable, key=lambda axis: self._is_cut[axis])
        self._axes = sorted(cut_axes_last[-2:])
        strips = [_strips(shape[axis], piece[axis]) for axis in self._axes]
        if len(strips) == 1:
            strips.insert(0, [_Strip(0, "")])  # one axis is drawn as a single row
        self._rows, self._columns = strips if strips else ([], [])
        if strips and any(is_cut and axis not in self._axes for axis, is_cut in enumerate(self._is_cut)):
            self.title += "; * is any index"

    def _label(self, row: _Strip, column: _Strip) -> str:
        index = dict(zip(reversed(self._axes), (column.number, row.number), strict=False))
        parts = [index.get(axis, "*" if is_cut else 0) for axis, is_cut in enumerate(self._is_cut)]
        return "..." if None in parts else ",".join(map(str, parts))

    def lines(self) -> list[str]:
        if not self._rows:
            return []
        cells = [[self._label(row, column) for column in self._columns] for row in self._rows]
        width = 2 + max(map(len, itertools.chain(*cells, (column.extent for column in self._columns))))
        margin = max(len(row.extent) for row in self._rows)
        rule = " " * margin + " +" + ("-" * width + "+") * len(self._columns)
        lines = [
            (" " * margin + "  " + " ".join(column.extent.center(width) for column in self._columns)).rstrip(),
            rule,
        ]
        for row, labels in zip(self._rows, cells, strict=True):
            lines += [f"{row.extent:>{margin}} |{'|'.join(label.center(width) for label in labels)}|", rule]
        return lines

    def svg(self) -> str:
        """Draw a ragged piece smaller and in another colour, though never too small for its label."""
        if not self._rows:
            return ""
        xs = [*itertools.accumulate((_WIDTH * max(c.share, 0.6) for c in self._columns), initial=_MARGIN)]
        ys = [*itertools.accumulate((_HEIGHT * max(r.share, 0.5) for r in self._rows), initial=_HEIGHT / 2)]
        columns = list(zip(self._columns, xs, xs[1:], strict=False))
        rows = list(zip(self._rows, ys, ys[1:], strict=False))
        texts = [((left + right) / 2, _HEIGHT / 4, column.extent) for column, left, right in columns]
        texts += [(_MARGIN / 2, (top + bottom) / 2, row.extent) for row, top, bottom in rows]
        shapes = []
        for (row, top, bottom), (column, left, right) in itertools.product(rows, columns):
            texts.append(((left + right) / 2, (top + bottom) / 2, self._label(row, column)))
            colour = "orange" if min(row.share, column.share) < 1 else "steelblue"
            place = f'x="{left:g}" y="{top:g}" width="{right - left:g}" height="{bottom - top:g}"'
            shapes.append(f'<rect {place} fill="{colour}" fill-opacity="0.3" stroke="gray"/>')
        shapes += [f'<text x="{x:g}" y="{y:g}" dy="0.35em">{text}</text>' for x, y, text in texts]
        style = 'font-family="monospace" font-size="12" text-anchor="middle" fill="currentColor"'
        return f'<svg width="{xs[-1] + 1:g}" height="{ys[-1] + 1:g}" {style}>{"".join(shapes)}</svg>'
