"""The commands that audit: audit, train, score and sweep."""

import os
import re
from typing import Annotated, Any, cast

import typer

from amm_jax.cli.options import Config, Coordinator, Distributed, Host, Hosts, Out, Overrides
from amm_jax.errors import InputError, RunError
from amm_jax.runtime import launch

_GATE_FAILED = 3
_DEMO = "demo"


def _summarise(found: dict[str, Any], out: str) -> None:
    from amm_jax.report import terminal
    from amm_jax.results import Results

    terminal.summarise(Results.model_validate(found), os.path.join(out, "report.html"))


def audit(
    config: Config = _DEMO,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The run folder. Default: runs/CONFIG, or runs/digits."),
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
    name = "digits" if config == _DEMO else os.path.splitext(os.path.basename(config))[0]
    out = out or os.path.join("runs", name)
    leader = launch.join(distributed, coordinator, hosts, host)
    from amm_jax.jobs.audit import run_audit

    results = run_audit(settings, out, progress=leader)
    if leader:
        _summarise(results, out)
    if "gate" in results and not results["gate"]["passed"]:
        raise typer.Exit(_GATE_FAILED)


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
    for name, reason in found["failed_gate"].items():
        print(f"GATE FAILED, {name}: {reason}")
    print(f"Tables: {os.path.join(out, 'sweep.csv')}, tables.md and tables.tex")
    if failed:
        raise RunError(
            f"{len(failed)} cell(s) failed:\n"
            + "\n".join(f"  {name}: {why}" for name, why in failed.items())
        )
    if found["failed_gate"]:
        raise typer.Exit(_GATE_FAILED)


COMMANDS = (audit, train, score, sweep)
