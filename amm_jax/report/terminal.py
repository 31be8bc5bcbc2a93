"""The summary that closes a command."""

from rich import box
from rich.console import Console
from rich.table import Table

from amm_jax.report.answers import answers
from amm_jax.results import Results


def _table(results: Results) -> Table:
    epsilon = results.worst_case[-1].epsilon
    forged = [f"worst AUC at {results.budget(epsilon)}", "against"] if epsilon else []
    table = Table("score", "honest AUC", "TPR at 1% FPR", *forged, box=box.SIMPLE)
    for worst in (row for row in results.worst_case if row.epsilon == epsilon):
        honest = results.row(worst.score)
        found = honest.tpr_at_fpr["0.01"]
        cells = [f"{honest.auc:.3f}", "n/a" if found is None else f"{found:.1%}"]
        cells += [f"{worst.auc:.3f}", worst.against] if epsilon else []
        table.add_row(worst.score, *cells)
    return table


def summarise(results: Results, report: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if results.metrics:
        console.print(_table(results))
    if results.models:
        target = results.models[0]
        console.print(
            f"The target's accuracy is {target.train_accuracy:.1%} on members and "
            f"{target.test_accuracy:.1%} on non-members.\n"
        )
    for answer in answers(results):
        console.print(f"{answer.question} {answer.verdict}. {answer.text}\n")
    remarks = {"Note": results.notes, "Left out": results.left_out, "WARNING": results.warnings}
    for heading, lines in remarks.items():
        for line in lines:
            console.print(f"{heading}: {line}", soft_wrap=True)
    if gate := results.gate:
        console.print(f"{'Gate passed' if gate.passed else 'GATE FAILED'}: {gate.reason}")
    console.print(f"Report: {report}", soft_wrap=True)
