"""The three answers that open a report and close a run, in plain words."""

from typing import NamedTuple

from amm_jax.forgery.aware import SCORE_AWARE
from amm_jax.forgery.catalogue import MFA
from amm_jax.forgery.threat import THREATS
from amm_jax.results import HONEST, Estimate, Results, WorstCase

_LEAKAGE = "How much does the model leak?"
_FORGERY = "How easily is the audit forged?"
_RECOVERY = "How much do the defences recover?"


class Answer(NamedTuple):
    question: str
    verdict: str
    text: str


def _interval(row: Estimate) -> str:
    return f"{row.auc:.2f} (95% interval {row.auc_ci[0]:.2f} to {row.auc_ci[1]:.2f})"


def _attacked(results: Results) -> str:
    """The best attack that has a defence. Forgers aim at those, and the others would flatter."""
    return max(results.hardened or results.attacks, key=lambda name: results.row(name).auc)


def _forgery(results: Results, worst: dict[str, WorstCase], epsilon: float) -> Answer:
    attack = _attacked(results)
    honest = results.row(attack)
    row = worst[attack]
    lowest = min((worst[name] for name in results.attacks), key=lambda row: row.auc)
    verdict = "Not by these forgers"
    if row.auc < honest.auc_ci[0]:
        verdict = "Easily" if row.auc <= 0.5 else "In part"
    change = THREATS[results.setting.norm].change
    text = f"Changing an image by at most {results.budget(epsilon)} {change} "
    if row.against == HONEST:
        text += f"did not lower {results.title(attack)}'s AUC of {honest.auc:.2f}."
    else:
        text += f"takes {results.title(attack)} from {honest.auc:.2f} to {row.auc:.2f} "
        text += f"(forger: {row.against})."
    if lowest is not row and lowest.against != HONEST:
        text += f" {results.title(lowest.score)} falls furthest, to {lowest.auc:.2f}."
    if (headline := results.leakage.score) != attack:
        text += (
            f" {results.title(headline)}, at which no forger aims, keeps {worst[headline].auc:.2f}."
        )
    if lowest.auc_ci[1] < 0.5:
        text += " Under 0.50, non-members look more like members than members do."
    return Answer(_FORGERY, verdict, text)


def _recovery(results: Results, worst: dict[str, WorstCase], epsilon: float) -> Answer:
    attack = _attacked(results)
    if not results.hardened:
        return Answer(_RECOVERY, "Not tested", "No defence was run.")
    if worst[attack].auc >= results.row(attack).auc_ci[0]:
        return Answer(_RECOVERY, "Nothing to recover", "These forgers took nothing away.")
    hardened = max((worst[name] for name in results.hardened.values()), key=lambda row: row.auc)
    best = max(hardened, worst.get("robust", hardened), key=lambda row: row.auc)
    ceiling = results.row(attack).auc
    floor = max(worst[attack].auc, 0.5)
    verdict = "Most of it" if best.auc - floor > 2 / 3 * (ceiling - floor) else "Part of it"
    if best.auc_ci[0] <= floor:  # no better than a coin toss, or than no defence
        verdict = "Nothing, at worst"
    text = ""
    if "robust" in worst:
        text = (
            f"The robust score has {results.row('robust').auc:.2f} on honest queries and "
            f"{_interval(worst['robust'])} at worst. "
        )
    title = results.title(hardened.score)
    text += f"The best of the paper's defences, {title}, has {hardened.auc:.2f} at worst"
    forgers = {row.against for row in results.metrics}
    if MFA.name in forgers:
        against_mfa = results.row(hardened.score, MFA.name, epsilon)
        text += f", and {against_mfa.auc:.2f} against the paper's own forger"
    text += ". This is evidence against the forgers that were run, and no proof."
    if SCORE_AWARE.name not in forgers:
        text += " The strongest, which aims at the score itself, was not among them."
    return Answer(_RECOVERY, verdict, text)


def answers(results: Results) -> list[Answer]:
    leakage = Answer(_LEAKAGE, results.leakage.verdict, results.leakage.reason)

    def unanswered(verdict: str, text: str) -> list[Answer]:
        return [leakage, Answer(_FORGERY, verdict, text), Answer(_RECOVERY, verdict, text)]

    if not results.finished:
        return unanswered("Not tested yet", "This was written before the forging began.")
    if results.featured is None:
        return unanswered("Not tested", "No forger was run.")
    if not results.leakage.shown:
        return unanswered("No verdict", "No leak was shown, so there is no finding to forge.")
    epsilon = results.featured.epsilon
    worst = {row.score: row for row in results.worst_case if row.epsilon == epsilon}
    return [leakage, _forgery(results, worst, epsilon), _recovery(results, worst, epsilon)]
