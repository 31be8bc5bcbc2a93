"""Tries this machine's accelerator within ten minutes, and prints a section for docs/scaling.md.

    make check-device [ARGS="--only audit --preset digits"]

A part that fails or runs out of time is reported as such, and the exit code is then 1.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
SECONDS = 590
# Each part's share of the time that is left when it starts, with those of the parts after it.
SHARES = {"tests": 5, "audit": 2, "benchmark": 3}
DESCRIBE = (
    "from amm_jax.progress import Progress; from amm_jax.runtime import job; "
    "job.begin(Progress(False)); print(job.hardware())"
)


class Outcome(NamedTuple):
    code: int | None  # None if it ran out of time
    seconds: float
    output: str
    errors: str

    @property
    def verdict(self) -> str:
        if self.code is None:
            return "OUT OF TIME"
        return "passed" if self.code == 0 else f"FAILED with code {self.code}"


def python(arguments: list[str], seconds: float) -> Outcome:
    """Each part has a process of its own, since a TPU serves one at a time."""
    began = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=os.environ | {"AMM_JAX_COMPARE_ALL": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        code = None
        try:
            process.communicate(timeout=seconds)
            code = process.returncode
        except subprocess.TimeoutExpired:
            pass
        finally:
            if code is None:
                os.killpg(process.pid, signal.SIGKILL)
        output, errors = process.communicate()
    return Outcome(code, time.monotonic() - began, output, errors)


def audit_figures(out: Path, preset: str) -> str:
    rows = json.loads((out / "results.json").read_text())["metrics"]
    aucs = [f"`{r['score']}` {r['auc']:.3f}" for r in rows if r["against"] == "clean"]
    return f"AUCs of the `{preset}` audit on honest queries: {', '.join(aucs)}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--preset", default="digits", help="of the audit; or a TOML file")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all parts together")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    device = python(["-c", DESCRIBE], options.seconds)
    if device.code != 0:
        sys.exit(device.errors.strip().rpartition("\n")[2] or "JAX did not start in time.")

    names = [name for name in SHARES if name in options.only]
    outcomes: dict[str, Outcome] = {}
    details = []
    with tempfile.TemporaryDirectory() as out:
        commands = {
            "tests": ["-m", "pytest", "-q", "-s", "tests/test_devices.py"],
            "audit": ["-m", "amm_jax", "audit", options.preset, "--out", out],
            "benchmark": ["scripts/benchmark.py", "--only", "resnet18"],
        }
        for i, name in enumerate(names):
            share = SHARES[name] / sum(SHARES[later] for later in names[i:])
            seconds = share * (deadline - time.monotonic())
            print(f"Running the {name}, for up to {seconds:.0f} s.", file=sys.stderr)
            outcome = outcomes[name] = python(commands[name], seconds)
            if outcome.code != 0:
                print(outcome.output[-4000:], outcome.errors[-4000:], sep="\n", file=sys.stderr)
            elif name == "audit":
                details.append(audit_figures(Path(out), options.preset))
            elif name == "tests":
                details += [line for line in outcome.output.splitlines() if "AUCs differ" in line]
            else:
                details.append(outcome.output.strip())

    print(f"### {device.output.strip()}\n\n| part | result | seconds |\n| --- | --- | --- |")
    for name, outcome in outcomes.items():
        print(f"| {name} | {outcome.verdict} | {outcome.seconds:.0f} |")
    for detail in details:
        print(f"\n{detail}")
    sys.exit(any(outcome.code != 0 for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
