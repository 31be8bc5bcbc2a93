"""Asks a model whether it prefers the published twins of a marked collection."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt8

from amm_jax.config.reading import parse_overrides
from amm_jax.data import pixels
from amm_jax.data.dataset import check_size
from amm_jax.data.pixels import Format
from amm_jax.errors import InputError
from amm_jax.marks import preference
from amm_jax.marks.collection import Marked, load_marks
from amm_jax.marks.folder import Location
from amm_jax.marks.manifest import toss
from amm_jax.marks.photos import as_image
from amm_jax.marks.preference import Answers
from amm_jax.marks.proof import Proof
from amm_jax.models.model import for_queries, map_pixels
from amm_jax.program import Program
from amm_jax.progress import Advance, Progress
from amm_jax.report.text_files import to_json
from amm_jax.runtime import job
from amm_jax.runtime.mapping import map_arrays
from amm_jax.stages import suspect

_FILES = ("proof.json", "proof.txt")
_IMAGES_AT_ONCE = 128
_TRIED_IMAGES = 64


def _check_commitment(posted: str, found: str) -> None:
    if re.sub(r"[\s-]", "", posted.lower()) != found.replace("-", ""):
        raise InputError(
            f"These are not the marks that {posted!r} commits to. Their commitment is {found}."
        )


def _completed(reading: Format, marked: Marked) -> Format:
    """What the model does not say of its input, the images do."""
    if reading.size and reading.channels:
        return reading
    shapes = {marked.photo(i).header.shape(reading.exif) for i in range(len(marked))}
    sizes = {shape[:2] for shape in shapes}
    if reading.size is None and len(sizes) > 1:
        raise InputError(
            "The images differ in size, and the model does not say which size it takes. Set "
            "data.size."
        )
    size = reading.size or sizes.pop()
    check_size(*size, "The model's input")
    return reading._replace(size=size, channels=reading.channels or max(s[2] for s in shapes))


def _fitted_twins(marked: Marked, reading: Format, i: int) -> UInt8[np.ndarray, "2 h w c"]:
    assert reading.size and reading.channels
    photo = marked.photo(i)
    # Twice the model's size is enough, unless its resizing picks out single pixels.
    enough = round(2 * max(reading.size) / reading.crop)
    twins = marked.twins(i, photo, None if reading.interpolation == "nearest" else enough)
    images = map(as_image if reading.exif else photo.as_stored, twins)
    return np.stack([pixels.fit(one, reading.size, reading.channels, reading) for one in images])


def _answers(found: suspect.Suspect, marked: Marked, reading: Format, advance: Advance) -> Answers:
    """Neither the queries nor their order depend on the coins, so a model may even keep state."""
    predict = None
    parts = []
    with marked.mapper() as each:
        for start in range(0, len(marked), _IMAGES_AT_ONCE):
            rows = range(start, min(start + _IMAGES_AT_ONCE, len(marked)))
            pairs = each(functools.partial(_fitted_twins, marked, reading), rows)
            twins = np.concatenate(list(pairs))
            shape = twins.shape[1:]
            if predict is None:
                predict = for_queries(found.load(shape), shape, images=twins[:_TRIED_IMAGES])
            program = Program("marks", preference.ask)
            logits = map_arrays(map_pixels(predict, shape), None, program, predict, [twins])
            by_image = logits["logits"].reshape(len(rows), 2, *logits["logits"].shape[1:])
            parts.append(preference.summarised(by_image))
            advance(len(rows))
    return Answers(*map(np.concatenate, zip(*parts, strict=True)))


def prove(
    model: Any,
    marked: Marked | Location,
    out: Location | None = None,
    *,
    settings: Sequence[str] | Mapping[str, Any] = (),
    commitment: str | None = None,
    progress: bool = False,
) -> Proof:
    """Tests whether `model` was trained on the marked images. It needs the outputs alone.

    `model` is anything that an audit takes as its target, or the path of one, or a run folder.
    `settings` say how it reads images, as in a config: `{"data.size": 224}`. `commitment` is one
    that was posted, which the marks must match. `out` gets proof.json and proof.txt.
    """
    log = Progress(progress)
    job.begin(log)
    if isinstance(marked, str | os.PathLike):
        marked = load_marks(marked)
    if not isinstance(marked, Marked):
        raise InputError(f"Give what mark returned, or its folder, not {type(marked).__name__}.")
    tossed = toss(marked.manifest)
    if commitment is not None:
        _check_commitment(commitment, tossed.commitment)
    given = parse_overrides(settings)
    found = suspect.find(model, given)
    reading = _completed(found.reading, marked)
    with contextlib.nullcontext() if out is None else job.claimed(out, _FILES, "prove") as folder:
        with log.task("Asking the model", len(marked)) as advance:
            answers = _answers(found, marked, reading, advance)
        if not answers.finite.any():
            raise InputError("The model returns NaN or infinity for all the images.")
        labels = [entry.label for entry in marked.manifest.images]
        preferences = preference.preferences(answers, labels)
        z = preference.z_score(preferences, tossed.coins)
        proof = Proof(
            p_value=preference.p_value(z),
            z=z,
            images=len(marked),
            preferred=int((np.where(tossed.coins, -preferences, preferences) > 0).sum()),
            undecided=int((preferences == 0).sum()),
            unanswered=int((~answers.finite).sum()),
            commitment=tossed.commitment,
            commitment_checked=commitment is not None,
            model=os.fspath(model) if isinstance(model, str | os.PathLike) else "given from Python",
            reading=reading._asdict(),
            settings=given,
        )
        if folder is not None:
            folder.write("proof.json", to_json(proof.as_json()))
            folder.write("proof.txt", f"{proof}\n")
    return proof
