"""Writes forged images that pass for members of a finished audit's target."""

import io
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from amm_jax import storage
from amm_jax.config.schema import checked_budget
from amm_jax.data.dataset import Dataset
from amm_jax.errors import InputError
from amm_jax.forgery import aware, catalogue
from amm_jax.forgery.forger import Forger
from amm_jax.progress import Progress
from amm_jax.report.text_files import to_csv
from amm_jax.results import Condition
from amm_jax.runtime import job
from amm_jax.runtime.folder import Location, absolute, replace
from amm_jax.scores.robust import ROBUST
from amm_jax.stages import migrate, plan
from amm_jax.stages.forge import Attempt, Forging
from amm_jax.stages.queries import Queries
from amm_jax.stages.stored import AS_AUDITED, FinishedAudit
from amm_jax.stages.user_code import UserCode


def forger_of(audit: FinishedAudit, method: str) -> Forger:
    known = plan.known_forgers(audit.code)
    wanted = Condition.parse(method)
    if wanted.name not in known:
        raise InputError(f"There is no forger {method!r}. Choose from {', '.join(known)}.")
    forger = known[wanted.name]
    if forger.uses_shadows and not audit.header.subjects.forgers:
        raise InputError(f"{forger.name} needs the forger's own shadows, and this run has none.")
    if forger.uses_target and audit.stored.profile is None:
        raise InputError(f"{forger.name} needs a finished audit of a target that has gradients.")
    is_number = wanted.variant.replace(".", "", 1).isdecimal()
    weight = float(wanted.variant) if is_number else max(audit.config.forge.adaptive_weights)
    variants = {v.variant: v for v in catalogue.variants(forger, [weight], audit.stored.aims)}
    default = ROBUST if forger is aware.SCORE_AWARE else next(iter(variants))
    variant = f"{weight:g}" if is_number else wanted.variant or default
    if variant not in variants:
        choices = (Condition.of(one, 0).label for one in variants.values())
        raise InputError(f"This run has no forger {method!r}. It has {', '.join(choices)}.")
    return variants[variant]


def _file_names(data: Dataset) -> list[str]:
    """`CLASS/name.png`, which `verify` reads back with the same labels."""

    def safe(text: str) -> str:
        return "".join("_" if c in "/\\\0" else c for c in text).lstrip(".") or "_"

    classes = [safe(data.classes[label]) for label in data.labels]
    stems = [safe(PurePosixPath(name).stem) for name in data.ids]
    names = [f"{folder}/{stem}" for folder, stem in zip(classes, stems, strict=True)]
    clash = max(Counter(name.lower() for name in names).values()) > 1
    return [f"{name}-{i}.png" if clash else f"{name}.png" for i, name in enumerate(names)]


def _png(image: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(buffer, "PNG")
    return buffer.getvalue()


def forge_images(
    run: Location,
    images: Location,
    out: Location,
    method: str = "mfa",
    epsilon: float | str | None = None,
    steps: int | None = None,
    *,
    target: Any = None,
    architecture: Any = None,
    forgers: Mapping[str, Callable[..., Any] | Forger] | None = None,
    progress: bool = True,
) -> list[str]:
    """Writes a forged PNG for each image, and returns their paths. Defaults are the run's.

    `score_aware` aims at `robust`; `score_aware@ratio` and `adaptive@0.5` name other variants.
    """
    log = Progress(progress)
    job.begin(log)
    code = UserCode(target, architecture, forgers=forgers or {})
    audit = FinishedAudit(run, code, log)
    settings = audit.config.forge
    forger = forger_of(audit, method)
    steps = settings.steps if steps is None else steps
    radius = checked_budget(
        max(settings.epsilon) if epsilon is None else epsilon, steps, settings.norm
    )
    path = absolute(out)
    if storage.exists(path) and (
        not storage.is_dir(path) or any(p.name[0] != "." for p in storage.children(path))
    ):
        raise InputError(
            f"{path} is not empty, and forgeries must neither replace nor mix with other files. "
            "Give a new folder."
        )
    models, runner = migrate.open_models(audit)
    data = audit.read(images)
    replace(path / AS_AUDITED, "")

    forging = Forging(runner, audit.config, models, audit.stored.profile, audit.stored.probing)
    forged = forging.forge(Attempt(forger, radius, Queries.of(data, np.arange(len(data)))), steps)
    names = _file_names(data)
    for name, image in zip(names, forged.images[:], strict=True):
        replace(path / name, _png(image))
    labels = np.array(data.classes)[data.labels]
    columns = {"path": [f"./{name}" for name in names], "label": labels, "original": data.ids}
    replace(path / "labels.csv", to_csv(columns))
    return [str(path / name) for name in names]
