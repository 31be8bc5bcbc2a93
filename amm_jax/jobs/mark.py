"""Marks images that are yet to be published. It needs no model, and does not load JAX."""

import math
from typing import Any

import numpy as np

from amm_jax.config.schema import checked_budget
from amm_jax.errors import InputError
from amm_jax.marks import folder, originals
from amm_jax.marks.collection import Marked, collect, load_marks
from amm_jax.marks.folder import Location
from amm_jax.progress import Progress

_FEW_IMAGES = 100


def _levels(epsilon: float | str) -> int:
    return math.floor(checked_budget(epsilon, 1, "inf") * 255 + 1e-6)


def mark(
    images: Any, labels: Any = None, epsilon: float | str = 8 / 255, *, seed: int | None = None
) -> Marked:
    """Marks images [n, height, width, channels], by `epsilon` at most in each pixel.

    They are uint8 or floats in [0, 1], and `marked.images` has the same form, on the 8-bit grid.
    Labels are optional, and may be any names or numbers. Without a `seed`, each call draws a new
    secret.
    """
    levels = _levels(epsilon)
    try:
        images = np.asarray(images)
    except ValueError as error:
        raise InputError("The images differ in size. Give them as files to mark_images.") from error
    given = originals.of_arrays(images, labels)
    if given.rounded:  # which has spent a part of the budget
        levels -= 1
    if not levels:
        raise InputError("Rounding these images to 8 bits leaves no mark within 1/255.")
    return collect(given.originals, levels, seed, floats=images.dtype != np.uint8)


def mark_images(
    images: Location,
    out: Location,
    epsilon: float | str = 8 / 255,
    *,
    seed: int | None = None,
    progress: bool = True,
) -> Marked:
    """Marks a folder of image files, a CSV list or an .npz file, and writes the owner's folder."""
    levels = _levels(epsilon)
    path = folder.require_new(out)
    log = Progress(progress)
    given = originals.read(images)
    for note in given.notes:
        log.say(note)
    if len(given.originals) < _FEW_IMAGES:
        log.say(f"{len(given.originals)} images seldom give a proof. Mark several hundred at once.")
    marked = collect(given.originals, levels, seed)
    with log.task("Marking", len(marked)) as advance:
        marked.save(path, advance)
    return load_marks(path)
