"""Whether the model leaks: yes, not shown, or no verdict."""

from collections.abc import Mapping
from typing import NamedTuple

from amm_jax import metrics, significance
from amm_jax.report.findings import Records
from amm_jax.results import Gate, Leakage

_LEVEL = 0.04  # the share of models without a leak in which one may be shown
_BACKWARDS = 0.005  # and the share that may be taken for swapped sides
_FEWEST = 10
_BLIND_AUC = 0.55
NOT_SHOWN, NO_VERDICT = "No leak shown", "No verdict"


class Doubts(NamedTuple):
    """What was found beside the attacks that could void their answer."""

    blind: metrics.Summary | None = None  # of an attack that never asks the model, if it works
    understated: str | None = None  # why finding nothing would prove nothing


def _size(figures: metrics.Summary) -> str:
    """An attack shows what can be found, never that no more can."""
    found = figures.tpr_at_fpr["0.01"]
    level = "A little"
    if figures.auc >= 0.6 or (found or 0) >= 0.05:
        level = "Clearly"
    if figures.auc >= 0.75 or (found or 0) >= 0.2:
        level = "A lot"
    if found is None or found <= 0.01:
        return f"{level}, at least"
    return f"{level}: at least {found:.1%} of members"


def _finding(title: str, figures: metrics.Summary) -> str:
    low, high = figures.auc_ci
    text = (
        f"The {title} attack ranks a member above a non-member with a chance (AUC) of "
        f"{figures.auc:.2f} (95% interval {low:.2f} to {high:.2f}); a coin toss gives 0.50."
    )
    if (found := figures.tpr_at_fpr["0.01"]) is not None:
        text += f" It finds {found:.1%} of the members while accusing 1% of the non-members."
    return text


def _voided(figures: metrics.Summary, blind: metrics.Summary | None) -> bool:
    if blind is None:
        return False
    return blind.auc_ci[0] >= _BLIND_AUC or figures.auc_ci[0] <= blind.auc_ci[1]


def judge(records: Records, attacks: Mapping[str, str], headline: str, doubts: Doubts) -> Leakage:
    """Any of `attacks` (titles by name) may show a leak, and the level allows for all of them."""
    if records.is_member is None:
        reason = "The file does not say who is a member, so there are scores and no metrics."
        return Leakage(score=headline, shown=None, verdict=NO_VERDICT, reason=reason)
    (trial,) = records.trials()
    sides = {name: (trial.members[name], trial.negatives[name]) for name in attacks}
    others = len(attacks) - 1
    shares = dict.fromkeys(attacks, 0.5 / max(others, 1)) | {headline: 0.5 if others else 1.0}
    adjusted = {name: significance.p_value(*sides[name]) / shares[name] for name in attacks}
    witness = min(adjusted, key=adjusted.__getitem__)
    figures = metrics.summarise(*sides[headline])
    finding = _finding(attacks[headline], figures)

    def leakage(shown: bool | None, verdict: str, reason: str) -> Leakage:
        return Leakage(
            score=headline,
            shown=shown,
            verdict=verdict,
            reason=reason,
            p_value=min(1.0, adjusted[witness]),
            auc=figures.auc,
            auc_ci=figures.auc_ci,
            tpr_at_fpr=figures.tpr_at_fpr,
        )

    if _voided(figures, doubts.blind):
        reason = (
            "The two sides can be told apart without the model, so the attacks do not measure "
            "leakage. Draw both at random from the same data."
        )
        return leakage(None, NO_VERDICT, reason)
    if significance.rank_p_value(*reversed(sides[headline])) < _BACKWARDS:
        reason = (
            f"Non-members look more like members than members do (AUC {figures.auc:.2f}). The "
            "sides are swapped, or they are not drawn from the same data."
        )
        return leakage(None, NO_VERDICT, reason)
    if adjusted[witness] <= _LEVEL:
        if adjusted[headline] > _LEVEL:
            figures_of_witness = metrics.summarise(*sides[witness])
            finding = _finding(attacks[witness], figures_of_witness)
            return leakage(True, _size(figures_of_witness), finding)
        return leakage(True, _size(figures), f"{finding} A stronger attack may find more.")
    if min(figures.positives, figures.negatives) < _FEWEST:
        return leakage(None, NO_VERDICT, f"A verdict needs {_FEWEST} records a side or more.")
    if doubts.understated:
        return leakage(None, NO_VERDICT, f"No attack beats chance, but {doubts.understated}.")
    reason = f"{finding} No attack beats chance, on average or on its surest records."
    return leakage(False, NOT_SHOWN, f"{reason} That is no proof of privacy.")


def gate(leakage: Leakage, limit: float) -> Gate:
    """Only a leak that was measured, and found within the limit, passes."""
    found = leakage.tpr_at_fpr.get("0.01")
    if leakage.shown is None:
        return Gate(limit=limit, passed=False, reason="There is no verdict on the leakage.")
    if found is None:
        reason = "There are too few non-members to measure a rate at 1% false alarms."
        return Gate(limit=limit, passed=False, reason=reason)
    side = "over" if found > limit else "within"
    reason = (
        f"At 1% false alarms the headline attack finds {found:.2%} of the members, which is "
        f"{side} the limit of {limit:.2%}."
    )
    return Gate(limit=limit, passed=found <= limit, reason=reason)
