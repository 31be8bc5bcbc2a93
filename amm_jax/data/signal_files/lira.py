"""A folder of LiRA experiments, as the release or lira-pytorch writes it."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from amm_jax.data.arrays import as_flags
from amm_jax.data.signal_files.balancing import drawn_together
from amm_jax.data.signal_files.folders import read_npy, single_out
from amm_jax.data.signal_files.shapes import check_numbers, check_shape
from amm_jax.data.signal_files.stored import Stored
from amm_jax.errors import InputError

_FINAL = "final"  # lira-pytorch scores a model once, after its training


def _natural(name: str) -> str:
    """A key that sorts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _scores_by_epoch(folder: Path) -> dict[str, Path]:
    if (folder / "scores.npy").is_file():
        return {_FINAL: folder / "scores.npy"}
    return {_natural(path.stem): path for path in folder.glob("scores/[!.]*.npy")}


def _finished(folders: list[Path]) -> dict[str, Path]:
    """The scores at the last epoch that two experiments reached: earlier ones leak less."""
    scores = {folder.name: _scores_by_epoch(folder) for folder in folders}
    reached = Counter(epoch for epochs in scores.values() for epoch in epochs if epoch != _FINAL)
    shared = [epoch for epoch, count in reached.items() if count > 1]
    last = max(shared or reached, default=_FINAL)
    return {
        name: epochs[epoch]
        for name, epochs in scores.items()
        for epoch in (last, _FINAL)
        if epoch in epochs
    }


def read_lira(root: Path, target: str | None) -> Stored:
    experiments = {
        path.parent
        for pattern in ("keep.npy", "scores.npy", "scores")
        for path in root.glob(f"[!.]*/{pattern}")
    }
    folders = sorted(experiments, key=lambda folder: _natural(folder.name))
    started = [folder for folder in folders if (folder / "keep.npy").is_file()]
    finished = _finished(started)
    if len(finished) < 2:
        raise InputError(
            f"{root} has {len(finished)} finished experiment(s), and needs the target and a "
            "shadow: each a folder with keep.npy and either scores.npy or scores/EPOCH.npy, which "
            "LiRA's score.py writes. Or give Privacy Meter's log folder, or an .npz file."
        )
    names = list(finished)
    if target not in (None, *names):
        raise InputError(
            f"{root} has no finished experiment {target}. Name one of: {', '.join(names)}."
        )
    scores = [read_npy(path) for path in finished.values()]
    for path, values in zip(finished.values(), scores, strict=True):
        check_numbers(values, path.name, path.parent)
        check_shape(values, path.name, scores[0].shape, path.parent)
    keeps = {}
    for folder in started:
        keeps[folder.name] = as_flags(read_npy(folder / "keep.npy"), folder / "keep.npy")
        check_shape(keeps[folder.name], "keep.npy", scores[0].shape[:1], folder)

    trained_on = np.stack([keeps[name] for name in names])
    stored = single_out(target or names[0], names, np.stack(scores), trained_on, root)
    notes = list(stored.notes)
    if skipped := [folder.name for folder in folders if folder.name not in finished]:
        notes.append(
            "Skipped as unfinished, without keep.npy or the scores of the others' last epoch: "
            f"{', '.join(skipped)}."
        )
    shared_draw = drawn_together(np.stack(list(keeps.values())))
    return stored._replace(notes=tuple(notes), shared_draw=shared_draw)
