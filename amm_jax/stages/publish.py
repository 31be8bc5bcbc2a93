"""The files that a job leaves in its folder."""

from typing import NamedTuple

import numpy as np

from amm_jax.data.dataset import Dataset
from amm_jax.data.split import Split
from amm_jax.report import html
from amm_jax.report.findings import Findings, Pictures, Records, Trial
from amm_jax.report.text_files import to_csv, to_json
from amm_jax.runtime import archive
from amm_jax.runtime.folder import FINDINGS, SIGNALS, RunFolder
from amm_jax.scores.attacks import signals_of
from amm_jax.scores.score import Examples
from amm_jax.stages.queries import Sample


class ForgedFindings(NamedTuple):
    """What the figures need beside results.json and records.csv."""

    trials: dict[int, Trial] = {}  # without the members' scores, where those are the honest ones
    pictures: Pictures = Pictures()


def write_split(folder: RunFolder, data: Dataset, split: Split, sample: Sample) -> None:
    role = np.full(len(data), "", object)
    role[split.members] = "member"
    role[split.non_members] = "non-member"
    role[split.population] = "population"
    role[split.spare] = "spare"
    role[split.canaries] = "canary, left out"
    role[split.planted("target")] = "canary, trained on"
    role[split.repeats] = "repeat"
    scored = np.isin(np.arange(len(data)), sample.records.rows)
    folder.write("split.csv", to_csv({"id": data.ids, "role": role, "scored": scored}))


def write_signals(folder: RunFolder, examples: Examples, sample: Sample, records: Records) -> None:
    """In the form that `score` reads, and the order of records.csv."""
    measured = examples.records.take(sample.order)
    signals = signals_of(measured, examples.population)
    arrays = signals._asdict() | {"kind": "margins"}
    arrays |= {"ids": records.ids, "labels": records.labels, "is_member": records.is_member}
    if measured.references and np.ndim(signals.target) == 1:
        whole = min(measured.references.values(), key=lambda kind: len(kind["in_mask"]))
        arrays |= {"references": whole["margins"][..., 0], "reference_in_mask": whole["in_mask"]}
    folder.write(SIGNALS, archive.pack(arrays))


def _write_figures(folder: RunFolder, findings: Findings) -> dict[str, bytes]:
    """Only a finished job has any, so that none is drawn twice."""
    from amm_jax.report import figures  # Matplotlib is slow to import, and most jobs draw nothing

    formats = ("png", "pdf") if folder.shared != folder.path else ("png",)  # a sweep is for a paper
    drawn = figures.draw(findings, formats) if findings.results.finished else {}
    for file in (f"{name}.{suffix}" for name in figures.FIGURES for suffix in formats):
        if file in drawn:
            folder.write(f"figures/{file}", drawn[file])
        else:  # an earlier run's, which may show pixels that are no longer asked for
            folder.remove(f"figures/{file}")
    return drawn


def write_report(folder: RunFolder, findings: Findings, show_ids: bool = False) -> None:
    """results.json goes last: where it is new, all the others are."""
    drawn = _write_figures(folder, findings)
    records = findings.records
    described = {"id": records.ids, "label": records.labels, "is_member": records.is_member}
    columns = {name: column for name, column in described.items() if column is not None}
    folder.write("records.csv", to_csv(columns | records.scores))
    forged = {
        i: trial._replace(members={}) if trial.members is findings.trials[0].members else trial
        for i, trial in enumerate(findings.trials[1:])
    }
    folder.write(FINDINGS, archive.pack(ForgedFindings(forged, findings.pictures)))
    folder.write("report.html", html.render(findings, drawn, show_ids))
    folder.write("results.json", to_json(findings.results.as_dict()))
