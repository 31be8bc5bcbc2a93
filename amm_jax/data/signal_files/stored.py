"""What the reader of each layout returns."""

from typing import NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]  # under the names that they have in an .npz file


class Stored(NamedTuple):
    arrays: Arrays
    kind: str | None = None  # where the file or its layout says it
    notes: tuple[str, ...] = ()
    shared_draw: bool = False  # whether the target's and the shadows' records were drawn together
