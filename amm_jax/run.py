"""A run folder, opened for a notebook. Nothing is read until it is asked for."""

import csv
import functools
import io
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from amm_jax import metrics
from amm_jax.data.csv_lists import unescaped
from amm_jax.errors import InputError
from amm_jax.progress import Progress
from amm_jax.report import html
from amm_jax.report.findings import Findings, Records, Scores
from amm_jax.results import HONEST, Results
from amm_jax.runtime import archive, job
from amm_jax.runtime.folder import FINDINGS, SIGNALS, Location, RunFolder
from amm_jax.signals import Predict, Signals
from amm_jax.stages import migrate
from amm_jax.stages.publish import ForgedFindings
from amm_jax.stages.stored import Entry, FinishedAudit
from amm_jax.stages.user_code import UserCode

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Models(Sequence[Predict]):
    """Each is loaded when it is asked for, so that an ensemble need not fit in memory."""

    def __init__(self, audit: FinishedAudit, entries: Sequence[Entry]) -> None:
        self._audit = audit
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Predict: ...
    @overload
    def __getitem__(self, index: slice) -> "_Models": ...
    def __getitem__(self, index: int | slice) -> "Predict | _Models":
        if isinstance(index, slice):
            return _Models(self._audit, self._entries[index])
        return self._audit.model(self._entries[index]).load()


class Run:
    def __init__(self, folder: RunFolder, code: UserCode) -> None:
        self._folder = folder
        self._code = code

    def _text(self, name: str) -> str:
        return (self._folder.path / name).read_bytes().decode()

    @functools.cached_property
    def results(self) -> Results:
        """What results.json holds, by attribute or by key."""
        found = json.loads(self._text("results.json"))
        if "leakage" not in found:
            found = migrate.results(found, self.records)
        return Results.model_validate(found)

    @functools.cached_property
    def records(self) -> Records:
        """The `ids`, `labels`, `is_member` and `scores` of records.csv, in the signals' order."""
        names, *rows = csv.reader(io.StringIO(self._text("records.csv"), newline=""))
        columns = dict(zip(names, zip(*rows, strict=True), strict=True))
        ids, labels = (
            np.array([unescaped(cell) for cell in columns.pop(name)]) if name in columns else None
            for name in ("id", "label")
        )
        is_member = np.array(columns.pop("is_member")) == "1" if "is_member" in columns else None
        assert ids is not None
        return Records(ids, labels, is_member, {k: np.array(v, float) for k, v in columns.items()})

    @property
    def scores(self) -> Scores:
        """Each score on the honest records."""
        return self.records.scores

    @property
    def is_member(self) -> np.ndarray | None:
        return self.records.is_member

    @functools.cached_property
    def _audit(self) -> FinishedAudit:
        job.start()
        return FinishedAudit(self._folder.path, self._code, Progress(False))

    @functools.cached_property
    def signals(self) -> Signals:
        """The margins that the attacks saw."""
        audit = self._folder.read_arrays(SIGNALS) if self.results.setting.model else None
        if audit is None:
            return migrate.signals(self._audit, self.results.setting, self.records)
        return Signals(*(audit[name] for name in Signals._fields))

    @functools.cached_property
    def target(self) -> Predict:
        return self._audit.model(self._audit.header.subjects.target[0]).load()

    @functools.cached_property
    def shadows(self) -> Sequence[Predict]:
        return _Models(self._audit, migrate.shadows(self._audit, self.results.setting.shadows))

    @functools.cached_property
    def _findings(self) -> Findings:
        stored = archive.unpack(ForgedFindings, self._folder.read_arrays(FINDINGS) or {})
        trials = self.records.trials()
        for _, trial in sorted(stored.trials.items()):
            trials.append(trial._replace(members=trial.members or trials[0].members))
        return Findings(self.results, self.records, trials, stored.pictures)

    def roc(
        self, score: str | None = None, against: str = HONEST, epsilon: float | None = None
    ) -> metrics.Roc:
        """`fpr` and `tpr` at every threshold, by default of the headline attack."""
        row = self.results.row(score or self.results.leakage.score, against, epsilon)
        label = row.condition._replace(variant=row.variant or row.condition.variant).label
        if (trial := self._findings.trial(label, row.epsilon)) is None:
            raise InputError("This run did not keep its forgeries' scores. Run the audit again.")
        return metrics.roc(trial.members[row.score], trial.negatives[row.score])

    def figure(self, name: str) -> "Figure":
        """One of the report's figures, drawn anew."""
        from amm_jax.report.figures import FIGURES, figure_of

        drawn = figure_of(self._findings, name) if name in FIGURES else None
        if drawn is None:
            raise InputError(f"This run has no figure {name!r}. It has {', '.join(self.figures)}.")
        return drawn

    @functools.cached_property
    def figures(self) -> dict[str, Callable[[], "Figure"]]:
        """A function for each figure that this run has."""
        from amm_jax.report.figures import FIGURES, figure_of

        names = [name for name in FIGURES if figure_of(self._findings, name)]
        return {name: functools.partial(self.figure, name) for name in names}

    def __repr__(self) -> str:
        return f"<Run {self._folder.path.name}: {self.results.leakage.verdict}>"

    def _repr_html_(self) -> str:
        return html.summary(self.results)


def load_run(folder: Location, *, target: Any = None, architecture: Any = None) -> Run:
    """Opens the folder of an `audit` or a `score`. Pass again what was given from Python."""
    opened = RunFolder.open(folder)
    if not (opened.path / "results.json").exists():
        raise InputError(f"{opened.path} holds no results. Give the folder of an audit or a score.")
    return Run(opened, UserCode(target, architecture))
