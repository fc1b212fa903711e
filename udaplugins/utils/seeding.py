"""Random generators that depend only on the seed, a purpose and a stream position."""

import secrets
import zlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy.random import Generator


def resolve_seed(seed: int) -> int:
    """Return `seed`, or a random seed if it is negative."""
    return seed if seed >= 0 else secrets.randbits(31)


def create_rng(seed: int, purpose: str, position: int) -> Generator:
    from numpy.random import default_rng  # NumPy would triple the time of `udaplugins --help`.

    return default_rng([seed, zlib.crc32(purpose.encode()), position])
