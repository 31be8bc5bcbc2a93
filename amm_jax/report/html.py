"""The report: one HTML file that needs no other, with all of the user's text escaped."""

import base64
from typing import Any

import jinja2
import numpy as np

from amm_jax.report import figures
from amm_jax.report.answers import answers
from amm_jax.report.findings import Findings, in_levels, title

_AT_RISK = 15
FORGERS = {
    "mfa": "the paper's forger: it raises the model's confidence as far as it can",
    "mfa_fast": "the same in an eighth of the steps",
    "i_fgsm": "one step of ε",
    "i_bim": "fixed steps",
    "i_pgd": "fixed steps from a random start",
    "i_cw": "fixed steps on the logit gap",
    "i_apgd": "shrinking steps",
    "cosine": "MFA without momentum",
    "adaptive": "keeps its gradient norm up; the worst of its penalty weights",
    "matched": "stops at a real member's confidence",
    "eot": "works through random flips and shifts",
    "eot_matched": "both of the last two",
    "transfer": "never queries the model, only its own shadows",
    "score_aware": "knows the scores and ascends each in turn; the worst of those",
    "mix:mfa": "honest and forged non-members, half each; it flatters a defence",
}


def _shade(auc: float) -> str:
    """Blue above chance and orange under it."""
    return f"rgba({'0,114,178' if auc > 0.5 else '213,94,0'},{min(abs(auc - 0.5) * 1.3, 0.55):.2f})"


def _grids(results: dict[str, Any]) -> list[dict[str, Any]]:
    """For each epsilon, the rows by score and then by forger."""
    grids = []
    for epsilon in sorted({row["epsilon"] for row in results["metrics"]} - {0}, reverse=True):
        cells: dict[str, dict[str, Any]] = {}
        for row in results["metrics"]:
            if row["epsilon"] in (0, epsilon):
                cells.setdefault(row["score"], {})[row["against"]] = row
        worst = sorted(
            (row for row in results["worst_case"] if row["epsilon"] == epsilon),
            key=lambda row: -row["auc"],
        )
        grids.append(
            {
                "epsilon": epsilon,
                "cells": cells,
                "worst": worst,
                "against": list(next(iter(cells.values()))),
            }
        )
    return grids


def _at_risk(findings: Findings) -> dict[str, Any]:
    records, results = findings.records, findings.results
    attack = results.get("best_attack") or ("rmia" if "rmia" in records.scores else "loss")
    scores = records.scores[attack]
    rows = (
        np.arange(len(scores)) if records.is_member is None else np.flatnonzero(records.is_member)
    )
    outsiders = None if records.is_member is None else scores[~records.is_member]
    return {
        "attack": attack,
        "rows": [
            {
                "id": records.ids[row],
                "label": None if records.labels is None else records.labels[row],
                "score": scores[row],
                "rivals": None if outsiders is None else int((outsiders >= scores[row]).sum()),
            }
            for row in rows[np.argsort(-scores[rows], kind="stable")[:_AT_RISK]]
        ],
    }


def render(findings: Findings, files: dict[str, bytes]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("amm_jax.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "named": title,
        "levels": in_levels,
        "shade": _shade,
        "fixed": lambda value: "n/a" if value is None else f"{value:.3f}",
        "percent": lambda value: "n/a" if value is None else f"{value:.1%}",
    }
    pictures = {
        name.removesuffix(".png"): base64.b64encode(data).decode()
        for name, data in files.items()
        if name.endswith(".png")
    }
    return environment.get_template("report.html.j2").render(
        r=findings.results,
        answers=answers(findings.results),
        grids=_grids(findings.results),
        at_risk=_at_risk(findings),
        pictures=pictures,
        captions=figures.CAPTIONS,
        forgers=FORGERS,
    )
