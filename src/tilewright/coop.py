"""Cooperative primitives for the groups of a thread kernel."""

from tilewright.language.coop.exchange import exchange
from tilewright.language.coop.load_store import load, store
from tilewright.language.coop.reduce_scan import reduce, scan
from tilewright.language.coop.sort import sort
from tilewright.language.scratch import storage

__all__ = ["exchange", "load", "reduce", "scan", "sort", "storage", "store"]
