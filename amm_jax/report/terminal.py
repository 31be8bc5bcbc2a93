"""The summary that closes a command."""

from rich import box
from rich.console import Console
from rich.table import Table

from amm_jax.report import answers, overview, tables
from amm_jax.report.next_steps import next_steps
from amm_jax.report.wording import fixed, percent
from amm_jax.results import Results


def _table(results: Results) -> Table:
    worst = tables.worst_cases(results)
    table = Table("score", "honest AUC", "TPR at 1% FPR", box=box.SIMPLE)
    if results.featured:
        table.add_column("worst AUC")
        table.add_column("against")
        table.caption = f"Forgers had a pixel budget of {results.budget(results.featured.epsilon)}."
    defences = [trade.defended.honest for trade in tables.trades(results)]
    for row in [*tables.attack_rows(results), *defences]:
        cells = [row.score, fixed(row.auc), percent(row.tpr_at_fpr.get("0.01"))]
        if worst:
            cells += [fixed(worst[row.score].auc), worst[row.score].against]
        table.add_row(*cells)
    return table


def _said(answer: answers.Answer) -> str:
    return f"{answer.question} {answer.verdict}. {answer.text}"


def _paragraphs(results: Results) -> list[list[str]]:
    """What matters most comes last, where it stays on the screen."""
    remarks = [f"Note: {note}" for note in results.notes]
    remarks += [f"Left out: {item}" for item in results.left_out]
    forging = []
    if results.featured:
        forging = [_said(answers.forgery(results)), _said(answers.defence(results))]
        forging.append(answers.NO_CURE)
    facts = [overview.title(results)]
    facts += [f"{fact.name}: {fact.text}" for fact in overview.facts(results)]
    leakage = [_said(answers.leakage(results))]
    leakage += [f"{fact.name}: {fact.text}" for fact in overview.privacy(results)]
    if results.privacy:
        leakage.append(overview.PRIVACY_EPSILON)
    trust = overview.trust(results)
    doubts = [f"How far can that be trusted? {trust.verdict}. {' '.join(trust.reasons)}"]
    doubts += [f"WARNING: {warning}" for warning in results.warnings]
    steps = ["What to do next"]
    for number, step in enumerate(next_steps(results), 1):
        code = f" `{step.code}`" if step.code else ""
        steps.append(f"{number}. {step.action}. {step.text}{code}")
    return [remarks, forging, facts, leakage, doubts, steps]


def summarise(results: Results, report: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if results.metrics:
        console.print(_table(results), "")
    for lines in filter(None, _paragraphs(results)):
        console.print("\n".join(lines), end="\n\n", soft_wrap=not console.is_terminal)
    if gate := results.gate:
        console.print(f"{'Gate passed' if gate.passed else 'GATE FAILED'}: {gate.reason}")
    console.print(f"Report: {report}", soft_wrap=True)
