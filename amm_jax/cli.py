"""The command line. JAX is imported only once a command runs, so --help answers at once."""

import os
import re
import sys
import threading
from typing import Annotated, Any

import typer

from amm_jax.errors import InputError, RunError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Membership-inference audits of image classifiers, and whether they can be forged.",
)

Config = Annotated[str, typer.Argument(help="A TOML file, or a preset such as fashion-mnist.")]
Run = Annotated[str, typer.Argument(help="The --out folder of a finished audit.")]
Images = Annotated[
    str, typer.Argument(help="Labelled images: class folders, a CSV list or an .npz file.")
]
Out = Annotated[str, typer.Option(metavar="DIR", help="The folder to write to.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Changes a setting. Repeat it for more."),
]
Distributed = Annotated[
    bool, typer.Option("--distributed", help="Join the other hosts of a TPU pod or SLURM job.")
]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Join a job by hand: the address of host 0.")
]
Hosts = Annotated[
    int | None, typer.Option(min=1, help="With --coordinator: how many hosts there are.")
]
Host = Annotated[
    int | None, typer.Option(min=0, help="With --coordinator: this host's number, from 0.")
]


def _supervise() -> None:
    """Goes on in a child process. JAX aborts when a host is lost, and the parent then says why."""
    lifeline, held = os.pipe()
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code not in (0, 2):
            print(
                "Error: this host stopped early. If the lines above say that a task died or a "
                "connection closed, another host was lost. Finished work is kept: start the same "
                "command again.",
                file=sys.stderr,
            )
        sys.exit(code if code in (0, 2) else 1)
    os.close(held)

    def end_with_parent() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _join(distributed: bool, coordinator: str | None, hosts: int | None, host: int | None) -> bool:
    """Whether this process is the one that reports."""
    joins = distributed or (coordinator, hosts, host) != (None, None, None)
    if joins:
        _supervise()
    from amm_jax.runtime import devices

    devices.configure()
    if joins:
        devices.join_hosts(coordinator, hosts, host)
    return devices.is_leader()


def _summarise(results: dict[str, Any], out: str) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from amm_jax.report.answers import answers
    from amm_jax.report.findings import in_levels

    console = Console(markup=False, highlight=False)
    if results["metrics"]:
        epsilon = results["worst_case"][-1]["epsilon"]
        forged = [f"worst AUC at {in_levels(epsilon)}", "against"] if epsilon else []
        table = Table("score", "honest AUC", "TPR at 1% FPR", *forged, box=box.SIMPLE)
        honest = {row["score"]: row for row in results["metrics"] if row["against"] == "clean"}
        for worst in (row for row in results["worst_case"] if row["epsilon"] == epsilon):
            row = honest[worst["score"]]
            found = row["tpr_at_fpr"]["0.01"]
            cells = [f"{worst['auc']:.3f}", worst["against"]] if epsilon else []
            table.add_row(
                row["score"],
                f"{row['auc']:.3f}",
                "n/a" if found is None else f"{found:.1%}",
                *cells,
            )
        console.print(table)
    for answer in answers(results):
        console.print(f"{answer.question} {answer.verdict}. {answer.text}\n")
    for heading, key in (("Note", "notes"), ("Left out", "left_out"), ("WARNING", "warnings")):
        for line in results[key]:
            console.print(f"{heading}: {line}", soft_wrap=True)
    console.print(f"Report: {os.path.join(out, 'report.html')}", soft_wrap=True)


@app.command()
def audit(
    config: Config = "digits",
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The run folder. Default: runs/CONFIG.")
    ] = None,
    overrides: Overrides = None,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    hosts: Hosts = None,
    host: Host = None,
) -> None:
    """Train a target and its shadows, forge non-members, score all and write a report."""
    from amm_jax.config import load_config

    settings = load_config(config, overrides or ())
    out = out or os.path.join("runs", os.path.splitext(os.path.basename(config))[0])
    leader = _join(distributed, coordinator, hosts, host)
    from amm_jax.pipeline.audit import run_audit

    results = run_audit(settings, out, progress=leader)
    if leader:
        _summarise(results, out)


@app.command()
def train(
    config: Config,
    out: Out,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Train every Nth model from the Ith, counted from 0.")
    ] = "0/1",
    overrides: Overrides = None,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    hosts: Hosts = None,
    host: Host = None,
) -> None:
    """Train the ensemble only. A later audit in the same folder reuses it."""
    from amm_jax.config import load_config

    settings = load_config(config, overrides or ())
    if not (parts := re.fullmatch(r"(\d+)/(\d+)", shard)):
        raise InputError(f"--shard {shard}: write I/N, such as 0/8.")
    leader = _join(distributed, coordinator, hosts, host)
    from amm_jax.pipeline.audit import train_ensemble

    names = train_ensemble(settings, out, (int(parts[1]), int(parts[2])), progress=leader)
    if leader:
        print(f"{len(names)} model(s) are ready in {out}.")


@app.command()
def score(
    signals: Annotated[
        str,
        typer.Argument(help="A signals .npz file, or an experiment folder of the LiRA release."),
    ],
    out: Out,
    target: Annotated[
        str | None, typer.Option(help="In a LiRA folder, the model to audit. Default: the first.")
    ] = None,
) -> None:
    """Run every attack on signals from any framework."""
    from amm_jax.pipeline.score import score_signals

    _summarise(score_signals(signals, out, target=target), out)


@app.command()
def forge(
    run: Run,
    images: Images,
    out: Out,
    method: Annotated[
        str, typer.Option(help="The forger, such as matched or score_aware.")
    ] = "mfa",
    epsilon: Annotated[str | None, typer.Option(help="Such as 4/255. Default: the run's.")] = None,
    steps: Annotated[int | None, typer.Option(help="Default: the run's.")] = None,
) -> None:
    """Write forged PNG files that pass for members of a run's target."""
    from amm_jax.pipeline.claims import forge_images

    print(
        f"{len(forge_images(run, images, out, method, epsilon, steps))} forged images are in {out}."
    )


@app.command()
def verify(
    run: Run,
    images: Images,
    out: Out,
    fpr: Annotated[
        float, typer.Option(help="The share of non-members, forged ones too, that may pass.")
    ] = 0.01,
) -> None:
    """Judge claims that images were in the training set of a run's target."""
    from amm_jax.pipeline.claims import verify_claims

    found = verify_claims(run, images, out, fpr)
    for verdict, count in found["counts"].items():
        print(f"{count:7d}  {verdict}")
    print(
        f"\nThe false-positive rate of {100 * fpr:g}% holds for honest non-members and, up to "
        f"{found['epsilon'] * 255:.3g}/255, for these forgers: "
        f"{', '.join(found['holds_against']) or 'none, since the audit ran none'}.\n"
        f"At that rate {found['tpr']:.1%} of true members show evidence, so 'no evidence' does "
        "not mean 'not a member'.\n"
        f"If all {len(found['claims'])} claims were false, up to "
        f"{found['expected_by_chance']:.3g} would be expected to pass. "
        f"For the batch as a whole use q_value: {found['discoveries']} pass at a false discovery "
        "rate of 5%.\n"
        f"Verdicts: {os.path.join(out, 'verdicts.csv')}"
    )


@app.command()
def sweep(
    sweep: Annotated[str, typer.Argument(help="A TOML file, or a preset such as paper-forgers.")],
    out: Out,
    overrides: Overrides = None,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    hosts: Hosts = None,
    host: Host = None,
) -> None:
    """Run a grid of audits that share their models, and write one table."""
    leader = _join(distributed, coordinator, hosts, host)
    from amm_jax.pipeline.sweep import run_sweep

    failed = run_sweep(sweep, out, overrides or (), progress=leader)["failed"]
    print(f"Tables: {os.path.join(out, 'sweep.csv')}, tables.md and tables.tex")
    if failed:
        raise RunError(
            f"{len(failed)} cell(s) failed:\n"
            + "\n".join(f"  {name}: {why}" for name, why in failed.items())
        )


def main() -> None:
    try:
        app()
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        code = 2 if isinstance(error, InputError) else 1
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            os._exit(code)  # an orderly exit would wait for hosts that will never come
        sys.exit(code)
