"""Attacks on signals that some other framework, or an earlier audit, computed."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from amm_jax.data.signal_files import Kind, read_signals
from amm_jax.errors import InputError
from amm_jax.report.findings import Findings, Records
from amm_jax.results import Setting
from amm_jax.runtime.folder import CALIBRATION, REPORT_FILES, Location
from amm_jax.runtime.job import claimed
from amm_jax.scores import attacks as attack_scores
from amm_jax.scores.combined import combined
from amm_jax.stages import calibrate, describe, evaluate, publish, signal_examples
from amm_jax.stages.plan import check_names
from amm_jax.stages.user_code import UserCode
from amm_jax.stages.verdict import Doubts


def score_signals(
    signals: Location,
    out: Location,
    *,
    target: str | None = None,
    kind: Kind | None = None,
    attacks: Mapping[str, Callable[..., Any]] | None = None,
    show_ids: bool = False,
) -> dict[str, Any]:
    """Runs every attack on a signals file, or on a folder of models whose `target` can be named."""
    queries = attack_scores.queries(1, False, 0)
    published = attack_scores.published(queries)
    check_names(UserCode(attacks=attacks or {}), published)
    own = [attack_scores.custom(name, attack, queries) for name, attack in (attacks or {}).items()]
    known = [*published, *own, combined(queries, published)]

    found = read_signals(signals, target, kind)
    margins = found.signals
    in_mask = np.asarray(margins.in_mask)
    notes = list(found.notes)
    if len(in_mask) and not np.size(margins.population_target):
        margins = signal_examples.own_population(margins)
        notes.append("There is no population, so RMIA ranks each record among the others.")
    lacking = {score.name: signal_examples.lacks(score, in_mask) for score in known}
    scores = [score for score in known if not lacking[score.name]]
    left_out = [f"{name}: {reason}" for name, reason in lacking.items() if reason]

    with claimed(out, REPORT_FILES) as folder:
        if (folder.path / CALIBRATION).exists():
            raise InputError(
                f"{folder.path} holds an audit, whose report this would replace. Use another "
                "folder."
            )
        examples = signal_examples.examples_of(margins, found.references, found.reference_in_mask)
        for score in scores:
            examples = calibrate.fit(score, examples)
        values = evaluate.apply(
            scores, examples, examples.records, found.is_member, np.arange(len(found.ids))
        )
        records = Records(found.ids, found.labels, found.is_member, values)
        trials = records.trials()
        name = describe.short_name(str(signals))
        results = describe.results(
            scores,
            records,
            trials,
            Doubts(),
            setting=Setting(
                data=name, shadows=len(in_mask), records=len(found.ids), date=describe.today()
            ),
            calibration=describe.calibration(scores, examples.fitted, bool(examples.stand_in)),
            warnings=[],
            notes=notes,
            left_out=[*left_out, "Forgers and defences: they need the model itself."],
        )
        publish.write_report(folder, Findings(results, records, trials), show_ids)
    return results.as_dict()
