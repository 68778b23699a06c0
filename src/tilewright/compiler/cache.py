"""Keeps artifacts on disk, under a hash of everything that goes into them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tilewright import disk_cache
from tilewright.compiler import toolchain
from tilewright.compiler.artifact import Artifact


def key_of(inputs: str) -> str:
    """`inputs` is the fingerprint of a program and of how it is to be compiled."""
    return disk_cache.key_of("artifact", inputs, toolchain.SOURCE_DIGEST, toolchain.nvrtc_identity())


def fetch(inputs: str, build: Callable[[], Artifact]) -> Artifact:
    """Read the artifact for these inputs, or else build and store it."""
    stored = disk_cache.read(key_of(inputs))
    if stored is not None:
        with contextlib.suppress(ValueError):
            return Artifact.from_bytes(stored)
    artifact = build()
    # Building loaded NVRTC, so the key now names the one that was really used.
    disk_cache.write(key_of(inputs), artifact.to_bytes())
    return artifact
