"""A tile's size for a length that is known only at a launch. Each new size is a compilation, so there are few."""

VECTOR = 16  # elements, so that rows of any type keep their alignment
_COPIED = 2048  # elements, by each block of a copy


def tile_size(length: int) -> int:
    """The least that holds `length`, of four sizes in each octave."""
    length = max(int(length), 1)
    octave = 1 << (length - 1).bit_length()
    step = max(octave // 8, min(octave, VECTOR))
    return -(-length // step) * step


def piece_to_copy(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The piece for a copy of this shape, which takes its elements from the last axes first, in powers of two."""
    piece: list[int] = []
    room = _COPIED
    for length in reversed(shape):
        piece.insert(0, min(1 << max(length - 1, 0).bit_length(), room))
        room //= piece[0]
    return tuple(piece)
