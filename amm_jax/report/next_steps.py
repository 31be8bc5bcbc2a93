"""What to do next, from what was found."""

from typing import NamedTuple

from amm_jax.report.overview import canaries_leak
from amm_jax.results import Results

_FEW = 100  # records a side


class Step(NamedTuple):
    action: str
    text: str
    code: str = ""  # a command or a setting that does it
    section: str = ""  # of the report, where it has more


_WARNINGS = Step("Mend the set-up", "Follow each warning, and run the audit again.")
_SIDES = Step(
    "Check the two sides",
    "Members are what the model was trained on. Draw the non-members from the same source.",
)
_MORE_RECORDS = Step(
    "Give more records",
    f"A rate at 1% false alarms needs {_FEW} non-members, and 1,000 a side are better.",
)
_GATE = Step(
    "Gate each release",
    "An audit that finds more than a set share of the members exits with 3.",
    "report.fail_above = 0.05",
)


def _is_small(results: Results) -> bool:
    row = results.row(results.leakage.score)
    return min(row.positives, row.negatives) < _FEW


def _mends(results: Results) -> list[Step]:
    """For a run with no verdict."""
    if not results.metrics:
        return [Step("Say who is a member", "Add this array to the signals file.", "is_member")]
    steps = []
    if results.warnings:
        steps.append(_WARNINGS)
    if results.row(results.leakage.score).auc_ci[1] < 0.5:
        steps.append(_SIDES)
    if _is_small(results):
        steps.append(_MORE_RECORDS)
    return steps or [_SIDES]


def _reduce(results: Results) -> Step:
    if results.privacy and results.privacy.promise:
        text = "DP-SGD with a smaller privacy ε leaks less. Weigh that against accuracy"
    else:
        text = "That takes new training. See what DP-SGD and other mitigations cost in accuracy"
    command = "amm-jax sweep mitigations --set base=YOUR.toml --out DIR"
    return Step("Reduce the leak", f"{text} (docs/mitigations.md).", command)


def _canaries(results: Results) -> Step:
    text = "Canaries show the risk to unusual records."
    if results.setting.given_target:
        text += " Let the audit train a model by your recipe."
    return Step("Test the worst case", text, "privacy.canaries = 200")


def next_steps(results: Results) -> list[Step]:
    """The most pressing first."""
    setting = results.setting
    if results.leakage.shown is None:
        return _mends(results)
    steps = []
    if results.warnings:
        steps.append(_WARNINGS)
    if results.leakage.shown or canaries_leak(results):
        steps.append(_reduce(results))
    if results.leakage.shown:
        text = "Check whether the members most easily found are sensitive."
        steps.append(Step("Look at the records most at risk", text, section="at-risk"))
    if _is_small(results):
        steps.append(_MORE_RECORDS)
    if setting.model is None:
        text = "With the model itself the attack can be stronger, and forged claims can be tested."
        steps.append(Step("Learn more", text, "amm-jax audit"))
        return steps
    if not setting.shadows:
        text = "With the training recipe, shadow models add attacks and can judge single claims."
        steps.append(Step("Learn more", text, "shadows.count = 8"))
    if results.privacy is None or results.privacy.canaries is None:
        steps.append(_canaries(results))
    if results.gate is None:
        steps.append(_GATE)
    return steps
