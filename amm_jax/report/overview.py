"""What was audited, and how far the answer can be trusted: the top of a report."""

import math
from typing import NamedTuple

from amm_jax.report import answers
from amm_jax.report.wording import counted, percent
from amm_jax.results import Results

_DIGEST_SHOWN = 12
_FEW_NON_MEMBERS = 1000  # under this, the threshold for 1% false alarms rests on under ten records
_RARE = 0.001
PRIVACY_EPSILON = (
    "The privacy ε limits what one record can change in the model; smaller is more private. It is "
    "not the forgers' pixel budget."
)


class Fact(NamedTuple):
    name: str
    text: str


def title(results: Results) -> str:
    """A given model's data is only the name of a folder, such as "members"."""
    setting = results.setting
    if setting.title:
        return setting.title
    if setting.model is None:
        return f"Membership audit of the model behind {setting.data}"
    if setting.given_target:
        return f"Membership audit of {setting.model}"
    return f"Membership audit of {setting.model} on {setting.data}"


def facts(results: Results) -> list[Fact]:
    setting = results.setting
    found = []
    if setting.model is None:
        found.append(Fact("Signals", f"{setting.data}, {counted(setting.records or 0, 'record')}"))
    else:
        origin = "as it was given" if setting.given_target else "trained by this audit"
        found.append(Fact("Model", f"{setting.model}, {origin}"))
    if setting.digest:
        found.append(Fact("Digest", setting.digest[:_DIGEST_SHOWN]))
    if setting.date:
        found.append(Fact("Date", setting.date))
    if results.models:
        target = results.models[0]
        text = f"{percent(target.train_accuracy)} on members, "
        text += f"{percent(target.test_accuracy)} on non-members"
        found.append(Fact("Accuracy", text))
    if setting.mitigations:
        found.append(Fact("Mitigations", ", ".join(setting.mitigations.names) or "none"))
    return found


def privacy(results: Results) -> list[Fact]:
    """The lower bound is rounded down and the promise up, so that both stay true."""
    if (known := results.privacy) is None:
        return []
    found = []
    if canaries := known.canaries:
        text = f"Of {canaries.count:,} mislabelled records, {canaries.planted:,} were trained on. "
        text += f"On them the attack has an AUC of {canaries.auc:.2f}"
        if (rate := canaries.tpr_at_fpr.get("0.01")) is not None:
            text += f", and finds {rate:.1%} at 1% false alarms"
        found.append(Fact("Canaries", f"{text}. They stand for the most unusual records."))
    if (bound := known.epsilon_lower_bound) is not None:
        text = (
            f"At least {math.floor(100 * bound) / 100:g}, with {100 * (known.confidence or 0):g}% "
        )
        text += f"confidence (δ = {known.delta:g})."
        if bound < 0.01:
            text += " A bound of 0 proves nothing."
        found.append(Fact("Privacy ε, measured", text))
    if known.promise:
        promised = math.ceil(round(100 * known.promise.epsilon, 6)) / 100
        text = f"At most {promised:g}, by DP-SGD (δ = {known.delta:g})."
        found.append(Fact("Privacy ε, promised", text))
    return found


def canaries_leak(results: Results) -> bool:
    if results.privacy is None or results.privacy.canaries is None:
        return False
    return results.privacy.canaries.auc_ci[0] > 0.5 or bool(results.privacy.epsilon_lower_bound)


class Trust(NamedTuple):
    verdict: str
    reasons: list[str]  # beside the warnings


def _sample(results: Results) -> str:
    row = results.row(results.leakage.score)
    text = f"It is an estimate from {counted(row.positives, 'member')} and "
    text += f"{counted(row.negatives, 'non-member')}."
    if row.tpr_at_fpr.get("0.01") is None:
        return f"{text} That is too few for a rate at 1% false alarms."
    if row.negatives < _FEW_NON_MEMBERS:
        return f"{text} With so few, the share found is rough."
    return text


def _luck(p_value: float) -> str:
    chance = f"under {_RARE:.1%}" if p_value < _RARE else f"{p_value:.1%}"
    return f"A model with no leak would look like this in {chance} of audits."


def trust(results: Results) -> Trust:
    leakage = results.leakage
    setting = results.setting
    if leakage.shown is None:
        reasons = ["This audit shows neither that the model leaks nor that it is safe."]
        if results.metrics:
            reasons.append("The figures below are for finding the fault. Do not quote them.")
        return Trust("Not at all", reasons)

    reasons = [_sample(results)]
    if leakage.shown:
        verdict = "As a lower bound"
        if leakage.p_value is not None:
            reasons.append(_luck(leakage.p_value))
        if results.privacy is None or results.privacy.canaries is None:
            reasons.append("It is an average. Unusual records can be at far greater risk.")
    else:
        verdict = "Only for these attacks"
        if canaries_leak(results):
            verdict = "Only for ordinary records"
            reasons.append("The canaries do leak, so unusual records are at risk.")
        else:
            reasons.append("A stronger attack, or one on unusual records, may still find a leak.")
    if not setting.shadows:
        reasons.append("No shadow models were used, so the attacks that need them did not run.")
    if setting.model is None:
        reasons.append("Signals cannot show whether both sides come from the same source.")
    if leakage.shown and results.featured:
        forgery = answers.forgery(results)
        reasons.append(f"It holds for unaltered images. {forgery.question} {forgery.verdict}.")
    return Trust("With caution" if results.warnings else verdict, reasons)
