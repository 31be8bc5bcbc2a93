"""Forges membership claims, and judges them, against the target of a finished audit."""

import dataclasses
import io
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import scipy.stats
from PIL import Image

from amm_jax import api, metrics
from amm_jax.data import labels, sources
from amm_jax.data.dataset import Dataset
from amm_jax.data.decoding import Format
from amm_jax.defence import robust
from amm_jax.errors import InputError
from amm_jax.pipeline import observing, outputs
from amm_jax.pipeline.extensions import Extensions
from amm_jax.pipeline.kit import Kit, open_kit
from amm_jax.pipeline.lab import Queries
from amm_jax.pipeline.plan import FORGER_NAMES
from amm_jax.progress import Progress
from amm_jax.runtime import devices
from amm_jax.runtime.folder import FORMAT, Location, RunFolder, absolute
from amm_jax.signals import Predict

EVIDENCE, NO_EVIDENCE, FORGED = "evidence of membership", "no evidence", "looks forged"


def _read(kit: Kit, images: Location) -> tuple[Dataset, Queries]:
    """The claims, read as the audit's data was, with the run's class numbers."""
    height, width, channels = kit.forge.lab.input_shape
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        data = sources.load(str(images), Format((height, width), channels), Path(scratch))
    data = labels.resolve(data, kit.classes, len(kit.classes))
    for note in data.notes:
        kit.forge.lab.progress.say(note)
    return data, Queries.of(data, np.arange(len(data)))


def _file_names(data: Dataset) -> list[str]:
    """`CLASS/name.png`, which `verify` reads back with the same labels."""

    def safe(text: str) -> str:
        return "".join("_" if c in "/\\\0" else c for c in text).lstrip(".") or "_"

    classes = [safe(data.classes[label]) for label in data.labels]
    names = [
        f"{folder}/{safe(PurePosixPath(name).stem)}"
        for folder, name in zip(classes, data.ids, strict=True)
    ]
    clash = max(Counter(name.lower() for name in names).values()) > 1
    return [f"{name}-{i}.png" if clash else f"{name}.png" for i, name in enumerate(names)]


def forge_images(
    run: Location,
    images: Location,
    out: Location,
    method: str = "mfa",
    epsilon: float | str | None = None,
    steps: int | None = None,
    *,
    target: Predict | None = None,
    architecture: Any = None,
    forgers: Mapping[str, Callable[..., Any]] | None = None,
    progress: bool = True,
) -> list[str]:
    """Writes a forged PNG for each image, and returns their paths. Defaults are the run's.

    `score_aware` aims at `robust`; `score_aware@ratio` and `adaptive@0.5` name other variants.
    """
    devices.configure()
    kit = open_kit(run, Extensions(target, architecture, forgers=forgers or {}), Progress(progress))
    family, at, variant = method.partition("@")
    if family not in (*FORGER_NAMES, *kit.forge.custom) or (
        at
        and family != "score_aware"
        and not (family == "adaptive" and variant.replace(".", "", 1).isdecimal())
    ):
        raise InputError(
            f"There is no forger {method!r}. Choose from "
            f"{', '.join([*FORGER_NAMES, *kit.forge.custom])}."
        )
    method = {
        "score_aware": "score_aware@robust",
        "adaptive": f"adaptive@{max(kit.config.forge.adaptive_weights)}",
    }.get(method, method)
    budget = max(kit.config.forge.epsilon) if epsilon is None else api.checked_epsilon(epsilon)
    steps = kit.forge.steps if steps is None else steps
    api.check_steps(steps)
    data, queries = _read(kit, images)
    names, path = _file_names(data), absolute(out)
    if path.exists() and (
        not path.is_dir() or any(not entry.name.startswith(".") for entry in path.iterdir())
    ):
        raise InputError(
            f"{path} is not empty, and forgeries must neither replace nor mix with other files. "
            "Give a new folder."
        )

    forged = dataclasses.replace(kit.forge, steps=steps)(method, budget, queries)
    folder = RunFolder(path)
    for name, image in zip(names, forged.images[:], strict=True):
        buffer = io.BytesIO()
        Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(buffer, "PNG")
        folder.write(name, buffer.getvalue())
    folder.write(
        "labels.csv",
        outputs.to_csv(
            {
                "path": [f"./{name}" for name in names],
                "label": np.array(data.classes)[data.labels],
                "original": data.ids,
            }
        ),
    )
    return [str(path / name) for name in names]


def _judge(
    kit: Kit, scores: np.ndarray, detections: np.ndarray, fpr: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The p-values of "a non-member, honest or forged" and of "not forged", and the verdicts."""
    p = np.max(
        [
            metrics.p_values(scores, known["robust"])
            for name, known in kit.scores.items()
            if name != "members"
        ],
        0,
    )
    genuine = (kit.scores["members"], kit.scores["clean 0.0"])
    p_genuine = np.max([metrics.p_values(-detections, -known["imprint"]) for known in genuine], 0)
    return (
        p,
        p_genuine,
        np.where(p_genuine <= fpr, FORGED, np.where(p <= fpr, EVIDENCE, NO_EVIDENCE)),
    )


def verify_claims(
    run: Location,
    images: Location,
    out: Location,
    fpr: float = 0.01,
    *,
    target: Predict | None = None,
    architecture: Any = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Judges each claim "this image was trained on", and returns what verdicts.json holds.

    A claim is compared with the audit's known non-members, honest and forged in each way, and
    takes the largest of those p-values. So `fpr` holds for each of those forgers.
    """
    devices.configure()
    kit = open_kit(run, Extensions(target, architecture), Progress(progress))
    if kit.parameters is None:
        raise InputError(
            "verify needs the robust score, and this audit has none. Run it with [train], 4 "
            "shadows or more and defence.robust = true."
        )
    fewest = min(len(known["robust"]) for name, known in kit.scores.items() if name != "members")
    if not 0 < fpr < 1:
        raise InputError(
            "The false-positive rate is a fraction between 0 and 1, such as 0.01 for 1%, not "
            f"{fpr}."
        )
    if fpr < 1 / (fewest + 1):
        raise InputError(
            f"The audit's {fewest} non-members cannot vouch for a rate under "
            f"{1 / (fewest + 1):.2g}. Raise --fpr, or audit with forge.records and data.evaluate "
            f"of {int(np.ceil(1 / fpr))} or more."
        )
    data, queries = _read(kit, images)
    folder = RunFolder.create(out)

    # A claim that is one of the shadows' own records must be put to shadows that did not see it.
    pool = np.concatenate([shadow.trained_on for shadow in kit.arena.shadows[:2]])
    known = dict(zip(kit.fingerprints[pool], pool, strict=True))
    queries = dataclasses.replace(
        queries, rows=np.array([known.get(fingerprint, -1) for fingerprint in data.fingerprints])
    )
    lab = kit.forge.lab
    with lab.progress.task(
        "Probing the claims", observing.probe_count(kit.arena, kit.instruments, [queries])
    ) as advance:
        (answers,) = observing.answers(lab, kit.arena, kit.instruments, [queries], advance)
    scores, detections = map(np.asarray, robust.scores(kit.parameters, answers))
    p, p_genuine, verdicts = _judge(kit, scores, detections, fpr)
    columns = {
        "id": data.ids,
        "label": np.array(data.classes)[data.labels],
        "verdict": verdicts,
        "p_value": p,
        "q_value": scipy.stats.false_discovery_control(p),
        "p_genuine": p_genuine,
        "robust": scores,
    }
    members = kit.scores["members"]
    forgers = [
        name.split()[0].partition("@")[0]
        for name in kit.scores
        if name not in ("members", "clean 0.0")
    ]
    summary = {
        "format": FORMAT,
        "fpr": fpr,
        "tpr": float(
            (_judge(kit, members["robust"], members["imprint"], fpr)[2] == EVIDENCE).mean()
        ),
        "holds_against": sorted(set(forgers)),
        "epsilon": max(kit.config.forge.epsilon),
        "counts": {
            verdict: int((verdicts == verdict).sum()) for verdict in (EVIDENCE, NO_EVIDENCE, FORGED)
        },
        "expected_by_chance": fpr * len(data),
        "discoveries": int(((columns["q_value"] <= 0.05) & (verdicts != FORGED)).sum()),
        "claims": [
            dict(zip(columns, row, strict=True))
            for row in zip(*(c.tolist() for c in columns.values()), strict=True)
        ],
    }
    folder.write("verdicts.csv", outputs.to_csv(columns))
    folder.write("verdicts.json", outputs.to_json(summary))
    return summary
