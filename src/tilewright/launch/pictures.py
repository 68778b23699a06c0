"""Draws how an output is cut into pieces."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tilewright.ir.roots import Root

_MAX_STRIPS = 5
_WIDTH, _HEIGHT, _MARGIN = 96, 44, 64  # in pixels, of a whole piece and of the row labels


class _Strip(NamedTuple):
    """A row or a column of pieces. One with no `number` stands for those that are left out."""

    number: int | None
    extent: str
    share: float = 1  # of a whole piece


def _strips(length: int, size: int | None) -> list[_Strip]:
    size = size or length
    count = -(-length // size)
    shown = range(count) if count <= _MAX_STRIPS else [0, 1, None, count - 1]
    extents = [0 if i is None else min(size, length - i * size) for i in shown]
    return [_Strip(i, str(n or "..."), n / size or 1) for i, n in zip(shown, extents, strict=True)]


class Picture:
    """It shows the last two axes that are cut. A cell has its piece's index, with `*` along the other axes."""

    def __init__(self, root: Root, shape: tuple[int, ...]) -> None:
        assert root.piece is not None
        shape, piece = shape[: root.visible_ndim], root.piece[: root.visible_ndim]
        self.title = f"`{root.name}`, {shape}, in pieces of {piece}"
        self.title += ", which start afresh at each split" * bool(root.splits)
        self._is_cut = [size is not None and size < length for length, size in zip(shape, piece, strict=True)]
        drawable = range(bool(root.splits), len(shape)) if all(shape) else ()
        self._axes = sorted(sorted(drawable, key=self._is_cut.__getitem__)[-2:])
        strips = [_strips(shape[axis], piece[axis]) for axis in self._axes]
        self._rows, self._columns = [[_Strip(0, "")], *strips][-2:] if strips else ([], [])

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
        """A ragged piece is smaller and of another colour, though never too small for its label."""
        if not self._rows:
            return ""
        xs = [*itertools.accumulate((_WIDTH * max(c.share, 0.6) for c in self._columns), initial=_MARGIN)]
        ys = [*itertools.accumulate((_HEIGHT * max(r.share, 0.5) for r in self._rows), initial=_HEIGHT / 2)]
        columns, rows = [*zip(self._columns, xs, xs[1:], strict=False)], [*zip(self._rows, ys, ys[1:], strict=False)]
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
