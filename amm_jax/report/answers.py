"""The three answers that open a report and close a run, in plain words."""

from typing import Any, NamedTuple

from amm_jax.report.findings import in_levels, title

Row = dict[str, Any]


class Answer(NamedTuple):
    question: str
    verdict: str
    text: str


def _interval(row: Row) -> str:
    return "{:.2f} (95% interval {:.2f} to {:.2f})".format(row["auc"], *row["auc_ci"])


def _find(results: dict[str, Any], score: str, against: str, epsilon: float) -> Row:
    return next(
        r
        for r in results["metrics"]
        if (r["score"], r["against"], r["epsilon"]) == (score, against, epsilon)
    )


def _leakage(results: dict[str, Any]) -> Answer:
    question = "How much does the model leak?"
    if not results["metrics"]:
        return Answer(
            question,
            "Not measured",
            "The file does not say who is a member, so there are scores and no metrics.",
        )
    row = _find(results, results["best_attack"], "clean", 0)
    verdict = "A little" if row["auc"] < 0.6 else "Clearly" if row["auc"] < 0.75 else "A lot"
    text = (
        f"The best attack, {title(row['score'])}, ranks a member above a non-member with a chance "
        f"(AUC) of {_interval(row)}; a coin toss gives 0.50."
    )
    if (found := row["tpr_at_fpr"]["0.01"]) is not None:
        text += f" It finds {found:.1%} of the members while accusing 1% of the non-members."
    if not results["setting"]["shadows"]:
        text += " Attacks with shadow models did not run, and usually find more."
    return Answer(question, verdict if row["auc_ci"][0] > 0.5 else "No leak shown", text)


def _forgery(results: dict[str, Any], worst: dict[str, Row], epsilon: float) -> Answer:
    honest, row = _find(results, results["best_attack"], "clean", 0), worst[results["best_attack"]]
    lowest = min((worst[name] for name in results["attacks"]), key=lambda row: row["auc"])
    verdict = (
        "Easily"
        if row["auc"] <= 0.5
        else "In part"
        if row["auc"] < honest["auc_ci"][0]
        else "Not by these forgers"
    )
    text = f"Changing each pixel of a non-member by at most {in_levels(epsilon)} "
    if row["against"] == "clean":
        text += f"did not lower {title(row['score'])}'s AUC of {honest['auc']:.2f}."
    else:
        text += (
            f"takes {title(row['score'])} from {honest['auc']:.2f} to {row['auc']:.2f} (forger: "
            f"{row['against']})."
        )
    if lowest is not row:
        text += f" {title(lowest['score'])} falls furthest, to {lowest['auc']:.2f}."
    if lowest["auc"] < 0.5:
        text += " Under 0.50, forgeries look more like members than members do."
    return Answer("How easily is the audit forged?", verdict, text)


def _recovery(results: dict[str, Any], worst: dict[str, Row], epsilon: float) -> Answer:
    hardened = max(
        (row for name, row in worst.items() if name.startswith("ar_")), key=lambda row: row["auc"]
    )
    best = max(hardened, worst.get("robust", hardened), key=lambda row: row["auc"])
    attack = results["best_attack"]
    ceiling, floor = _find(results, attack, "clean", 0)["auc"], max(worst[attack]["auc"], 0.5)
    verdict = "Most of it" if best["auc"] - floor > 2 / 3 * (ceiling - floor) else "Part of it"
    if best["auc_ci"][0] <= floor:  # no better than a coin toss, or than no defence
        verdict = "Nothing, at worst"
    text = ""
    if "robust" in worst:
        honest = _find(results, "robust", "clean", 0)
        text = (
            f"The robust score has {honest['auc']:.2f} on honest queries and "
            f"{_interval(worst['robust'])} at worst. "
        )
    text += (
        f"The best of the paper's defences, {title(hardened['score'])}, has {hardened['auc']:.2f} "
        "at worst"
    )
    if results["featured"]["against"] == "mfa":
        text += (
            f", and {_find(results, hardened['score'], 'mfa', epsilon)['auc']:.2f} against the "
            "paper's own forger"
        )
    text += ". This is evidence against the forgers that were run, and no proof."
    if not any(row["against"] == "score_aware" for row in results["metrics"]):
        text += " The strongest, which aims at the score itself, was not among them."
    return Answer("How much do the defences recover?", verdict, text)


def answers(results: dict[str, Any]) -> list[Answer]:
    if "featured" not in results:
        questions = ("How easily is the audit forged?", "How much do the defences recover?")
        return [
            _leakage(results),
            *(Answer(question, "Not tested", "No forger was run.") for question in questions),
        ]
    epsilon = results["featured"]["epsilon"]
    worst = {row["score"]: row for row in results["worst_case"] if row["epsilon"] == epsilon}
    return [
        _leakage(results),
        _forgery(results, worst, epsilon),
        _recovery(results, worst, epsilon),
    ]
