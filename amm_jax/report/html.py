"""The report: one HTML file that needs no other, with all of the user's text escaped."""

import base64
import functools
from collections.abc import Mapping

import jinja2

from amm_jax.report import answers, overview, tables, wording
from amm_jax.report.findings import Findings
from amm_jax.report.next_steps import next_steps
from amm_jax.results import Results

_MIX = {"mix:mfa": "honest and forged non-members, half each; it flatters a defence"}


def _shade(auc: float) -> str:
    """Blue above chance and orange under it."""
    return f"rgba({'0,114,178' if auc > 0.5 else '213,94,0'},{min(abs(auc - 0.5) * 1.3, 0.55):.2f})"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("amm_jax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        shade=_shade, fixed=wording.fixed, percent=wording.percent, counted=wording.counted
    )
    environment.globals.update(
        answers=answers, overview=overview, tables=tables, next_steps=next_steps
    )
    return environment


def summary(results: Results) -> str:
    """A fragment for a notebook."""
    return _environment().get_template("summary.html.j2").render(r=results)


def render(findings: Findings, files: Mapping[str, bytes], show_ids: bool) -> str:
    """`files` are the figures, by name."""
    pictures = {
        name.removesuffix(".png"): base64.b64encode(data).decode()
        for name, data in files.items()
        if name.endswith(".png")
    }
    template = _environment().get_template("report.html.j2")
    return template.render(
        r=findings.results,
        at_risk=tables.at_risk(findings),
        show_ids=show_ids,
        pictures=pictures,
        forgers=findings.results.forgers | _MIX,
    )
