"""A tile's size for a length that is known only at a launch. Each new size is a compilation, so there are few."""

VECTOR = 16  # elements, so that rows of any type keep their alignment


def tile_size(length: int) -> int:
    """The least that holds `length`, of four sizes in each octave."""
    length = max(int(length), 1)
    octave = 1 << (length - 1).bit_length()
    step = max(octave // 8, min(octave, VECTOR))
    return -(-length // step) * step
