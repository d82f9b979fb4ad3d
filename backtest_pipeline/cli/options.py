"""The arguments that several commands share."""

from pathlib import Path

import click

study_argument = click.argument("study_file", metavar="STUDY", type=click.Path(path_type=Path))
out_option = click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The results folder. By default results/NAME.",
)
