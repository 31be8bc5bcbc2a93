"""The commands for owners of images: mark and prove."""

import os
from typing import Annotated

import typer

from amm_jax.cli.options import Out, Overrides


def mark(
    images: Annotated[
        str, typer.Argument(help="A folder of images, a CSV list or an .npz file. Labels help.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder.")],
    epsilon: Annotated[str, typer.Option(help="The most that a pixel changes.")] = "8/255",
) -> None:
    """Mark images before they are published, to show later that a model trained on them."""
    from amm_jax.jobs.mark import mark_images
    from amm_jax.marks.folder import PRIVATE, PUBLISH

    marked = mark_images(images, out, epsilon)
    print(
        f"Publish the {len(marked)} images in {os.path.join(out, PUBLISH)}, and never their "
        "originals.\n"
        f"Keep {os.path.join(out, PRIVATE)} to yourself, with a backup: a proof needs it.\n"
        "Post this line now, where it gets a date:\n"
        f"Commitment: {marked.commitment}"
    )


def prove(
    marks: Annotated[str, typer.Argument(help="The --out folder of mark.")],
    model: Annotated[
        str,
        typer.Argument(
            help="A model's file, folder or hub name, module:factory, or an audit's folder or "
            "config."
        ),
    ],
    out: Out,
    overrides: Overrides = None,
    commitment: Annotated[
        str | None, typer.Option(help="One that was posted. The marks must match it.")
    ] = None,
) -> None:
    """Test whether a model was trained on marked images."""
    from amm_jax.jobs import prove as job

    proof = job.prove(
        model, marks, out, settings=overrides or (), commitment=commitment, progress=True
    )
    print(f"{proof}\nProof: {os.path.join(out, 'proof.json')}")


COMMANDS = (mark, prove)
