"""The command line. JAX is imported only once a command runs, so --help answers at once."""

import io
import os
import re
import sys
from typing import Annotated, Any, cast

import typer

from amm_jax.errors import InputError, RunError
from amm_jax.runtime import launch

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


def _summarise(found: dict[str, Any], out: str) -> None:
    from amm_jax.report import terminal
    from amm_jax.results import Results

    terminal.summarise(Results.model_validate(found), os.path.join(out, "report.html"))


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
    leader = launch.join(distributed, coordinator, hosts, host)
    from amm_jax.jobs.audit import run_audit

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
    leader = launch.join(distributed, coordinator, hosts, host)
    from amm_jax.jobs.train import train_ensemble

    names = train_ensemble(settings, out, (int(parts[1]), int(parts[2])), progress=leader)
    if leader:
        print(f"{len(names)} model(s) are ready in {out}.")


@app.command()
def score(
    signals: Annotated[
        str,
        typer.Argument(help="A signals .npz file, or a folder of LiRA or Privacy Meter."),
    ],
    out: Out,
    target: Annotated[
        str | None, typer.Option(help="In a folder, the model to audit. Default: the first.")
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(help="margins, losses, probabilities, log_probabilities or logits."),
    ] = None,
    ids: Annotated[bool, typer.Option("--ids", help="Name records in the report.")] = False,
) -> None:
    """Run every attack on signals from any framework."""
    from amm_jax.jobs.score import score_signals

    _summarise(score_signals(signals, out, target=target, kind=cast(Any, kind), show_ids=ids), out)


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
    from amm_jax.jobs.forge import forge_images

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
    from amm_jax.jobs.verify import verify_claims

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
    leader = launch.join(distributed, coordinator, hosts, host)
    from amm_jax.jobs.sweep import run_sweep

    found = run_sweep(sweep, out, overrides or (), progress=leader)
    failed = found["failed"]
    for name, warnings in found["warnings"].items():
        for warning in warnings:
            print(f"WARNING, {name}: {warning}")
    print(f"Tables: {os.path.join(out, 'sweep.csv')}, tables.md and tables.tex")
    if failed:
        raise RunError(
            f"{len(failed)} cell(s) failed:\n"
            + "\n".join(f"  {name}: {why}" for name, why in failed.items())
        )


def main() -> None:
    launch.stop_on_interrupt()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # paths need not be text
    try:
        app()
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        launch.leave(2 if isinstance(error, InputError) else 1)
