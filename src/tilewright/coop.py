"""Cooperative primitives for the groups of a thread kernel."""

from tilewright.language.coop.combining import reduce, scan
from tilewright.language.coop.rearranging import exchange
from tilewright.language.coop.sorting import sort
from tilewright.language.coop.transfer import load, store
from tilewright.language.scratch import storage

__all__ = ["exchange", "load", "reduce", "scan", "sort", "storage", "store"]
