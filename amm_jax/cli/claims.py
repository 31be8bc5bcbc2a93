"""The commands that make and judge claims against a finished run: forge and verify."""

import os
from typing import Annotated

import typer

from amm_jax.cli.options import Images, Out, Run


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


def verify(
    run: Run,
    images: Annotated[
        str, typer.Argument(help="A folder, a CSV list or an .npz file. Labels are optional.")
    ],
    out: Out,
    fpr: Annotated[
        float, typer.Option(help="The share of non-members, forged ones too, that may pass.")
    ] = 0.01,
) -> None:
    """Judge claims that images were in the training set of a run's target."""
    from amm_jax.jobs.verify import verify_claims

    found = verify_claims(run, images, out, fpr)
    collection = found["collection"]
    lines = [
        f"The collection: {collection['verdict']}.",
        f"  p = {collection['p_value']:.2g} if its images may have been forged, and "
        f"{collection['p_value_if_honest']:.2g} if they are as they were found.",
        "  Neither holds against someone who picked the images after querying the model.",
        "",
        "The single claims:"
        if found["labelled"]
        else "The single claims, as the model labels them:",
        *(f"{count:7d}  {verdict}" for verdict, count in found["counts"].items()),
        "",
        f"The false-positive rate of {100 * fpr:g}% holds for non-members that are honest, "
        f"{', '.join(found['holds_for'])}; up to {found['visible_budget']} for score_aware; and "
        f"up to {found['budget']} for these forgers: "
        f"{', '.join(found['holds_against']) or 'none, since the audit ran none'}.",
        f"At that rate {found['tpr']:.1%} of true members show evidence, so 'no evidence' does "
        "not mean 'not a member'.",
        f"If all {len(found['claims'])} claims were false, up to "
        f"{found['expected_by_chance']:.3g} would be expected to pass. To tell which are true use "
        f"q_value: {found['discoveries']} of {found['distinct_images']} distinct images pass at a "
        "false discovery rate of 5%.",
        f"Verdicts: {os.path.join(out, 'verdicts.csv')}",
    ]
    print("\n".join(lines))


COMMANDS = (forge, verify)
