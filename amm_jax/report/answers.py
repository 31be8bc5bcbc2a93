"""The answers on leakage, forgery and defence, in plain words."""

from typing import NamedTuple

from amm_jax.forgery.aware import SCORE_AWARE
from amm_jax.forgery.threat import THREATS
from amm_jax.report.tables import trades, worst_cases
from amm_jax.results import HONEST, Results

_LEAKAGE = "How much does the model leak?"
_FORGERY = "Can altered images fool the audit?"
_DEFENCE = "Can an auditor see through forged claims?"
NO_CURE = (
    "The defences protect the auditor against forged claims. They do not change the model, and "
    "they do not reduce its leak."
)


class Answer(NamedTuple):
    question: str
    verdict: str
    text: str


def leakage(results: Results) -> Answer:
    return Answer(_LEAKAGE, results.leakage.verdict, results.leakage.reason)


def _unanswered(results: Results, question: str) -> Answer | None:
    if not results.finished:
        return Answer(question, "Not tested yet", "This was written before the forging began.")
    if results.featured is None:
        return Answer(question, "Not tested", "No forger was run.")
    if not results.leakage.shown:
        return Answer(question, "No verdict", "No leak was shown, so there is no finding to forge.")
    return None


def _is_forged(results: Results, score: str) -> bool:
    return worst_cases(results)[score].auc < results.row(score).auc_ci[0]


def forgery(results: Results) -> Answer:
    """Of the headline attack."""
    if answer := _unanswered(results, _FORGERY):
        return answer
    worst = worst_cases(results)
    headline = results.leakage.score
    title = results.title(headline)
    honest = results.row(headline)
    row = worst[headline]
    lowest = min((worst[name] for name in results.attacks), key=lambda row: row.auc)

    verdict = "Not by these forgers"
    if _is_forged(results, headline):
        verdict = "Easily" if row.auc <= 0.5 else "In part"
    elif any(_is_forged(results, name) for name in results.attacks):
        verdict = "Against some attacks"

    change = THREATS[results.setting.norm].change
    text = f"Changing an image by at most {results.budget(row.epsilon)} {change} "
    text += "(the pixel budget) "
    if row.against == HONEST:
        text += f"did not lower the {title} attack's AUC of {honest.auc:.2f}."
    else:
        text += f"takes the {title} attack's AUC from {honest.auc:.2f} to {row.auc:.2f} "
        text += f"(forger: {row.against})."
    if verdict != "Easily" and all(r.condition.variant != headline for r in results.variants):
        text += " A forger aimed at that very attack may take it lower."
    if lowest is not row and lowest.against != HONEST:
        text += f" {results.title(lowest.score)} ends lowest, at {lowest.auc:.2f}."
    if lowest.auc_ci[1] < 0.5:
        text += " Under 0.50, forgeries look more like members than members do."
    return Answer(_FORGERY, verdict, text)


def defence(results: Results) -> Answer:
    """Of the defence with the best worst case, against the headline attack without one."""
    if answer := _unanswered(results, _DEFENCE):
        return answer
    if not (defences := trades(results)):
        return Answer(_DEFENCE, "Not tested", "No defence was run.")
    headline = results.leakage.score
    title = results.title(headline)
    if not _is_forged(results, headline):
        text = f"These forgers did not mislead the {title} attack. Others might."
        return Answer(_DEFENCE, "No defence was needed", text)

    honest = results.row(headline)
    undefended = worst_cases(results)[headline]
    best = defences[0].defended
    floor = max(undefended.auc, 0.5)
    verdict = "In part"
    if best.worst.auc - floor > 2 / 3 * (honest.auc - floor):
        verdict = "Mostly"
    if best.worst.auc_ci[0] <= floor:  # no better than a coin toss, or than no defence
        verdict = "No defence helps against the worst"

    low, high = best.worst.auc_ci
    text = (
        f"Under the worst forgery the best defence, {results.title(best.worst.score)}, has an AUC "
        f"of {best.worst.auc:.2f} (95% interval {low:.2f} to {high:.2f}), where {title} has "
        f"{undefended.auc:.2f}."
    )
    found = honest.tpr_at_fpr.get("0.01")
    if found is not None and best.honest_tpr is not None:
        text += (
            f" On honest queries it finds {best.honest_tpr:.1%} of the members at 1% false alarms, "
            f"where {title} finds {found:.1%}."
        )
    text += " This is evidence against the forgers that were run, and no proof."
    if all(row.against != SCORE_AWARE.name for row in results.metrics):
        text += " The strongest, which aims at the scores themselves, was not among them."
    return Answer(_DEFENCE, verdict, text)
