"""Small pieces of English for messages."""

from __future__ import annotations

import re

_VOWEL_SOUND = re.compile(r"[aeio8]|1[18](\d{3})*(?!\d)", re.IGNORECASE)  # "uint8" has none, and "11" and "18" have


def a(noun: object) -> str:
    """With its article: "a uint8", "an int8", "an 8x4 tile"."""
    return f"{'an' if _VOWEL_SOUND.match(str(noun)) else 'a'} {noun}"


def amounts(needed: int, limit: int) -> tuple[str, str]:
    """Two counts of bytes, in KiB unless they would then read as equal."""
    if needed // 1024 == limit // 1024:
        return f"{needed:,} bytes", f"{limit:,} bytes"
    return f"{needed // 1024} KiB", f"{limit // 1024} KiB"
