"""Arguments and options that several commands take."""

from typing import Annotated

import typer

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
