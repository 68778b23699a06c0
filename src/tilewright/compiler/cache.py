"""Keeps artifacts on disk, under a hash of everything that goes into them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tilewright import disk_cache
from tilewright.backends.cuda.codegen import nvrtc
from tilewright.compiler import toolchain
from tilewright.compiler.artifact import Artifact


def key_of(inputs: str) -> str:
    """`inputs` is the fingerprint of a program and of how it is to be compiled."""
    return disk_cache.key_of("artifact", inputs, toolchain.SOURCE_DIGEST, nvrtc.identity())


def fetch(inputs: str, build: Callable[[], Artifact]) -> Artifact:
    """Read the artifact for these inputs, or else build and store it."""
    key = key_of(inputs)
    stored = disk_cache.read(key)
    if stored is not None:
        with contextlib.suppress(ValueError):
            return Artifact.from_bytes(stored)
    artifact = build()
    disk_cache.write(key, artifact.to_bytes())
    return artifact
