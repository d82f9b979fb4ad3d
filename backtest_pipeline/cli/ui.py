"""backtest ui"""

import socket
from pathlib import Path

import click

from backtest_pipeline.cli.options import out_option
from backtest_pipeline.errors import InputError


@click.command()
@click.argument("study_files", metavar="[STUDY]...", nargs=-1, type=click.Path(path_type=Path))
@out_option
@click.option("--port", default=3000, type=click.IntRange(1, 65_535), show_default=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="The UI has no login.")
def ui(study_files: tuple[Path, ...], out: Path | None, port: int, host: str) -> None:
    """Open the Dagster UI, with schedules and alerts. With no STUDY, for all that have run here."""
    from filelock import FileLock, Timeout

    from backtest_pipeline.alerts.receivers import describe_invalid_receivers, load_receivers
    from backtest_pipeline.defs.deployment.instance import open_instance, write_ui_address
    from backtest_pipeline.defs.deployment.services import run_services

    home, studies = _resolve_home_and_studies(study_files, out)
    for warning in describe_invalid_receivers(load_receivers()):
        click.echo(warning, err=True)
    try:
        # Two daemons on one instance would each start every scheduled run.
        with FileLock(home / "ui.lock", blocking=False), open_instance(home):
            _validate_port_is_free(host, port)
            write_ui_address(home, address := _format_address(host, port))
            click.echo(f"Dagster UI: {address} (ready in a few seconds; Ctrl-C stops it)")
            run_services(host, port, home, studies)
    except Timeout:
        raise InputError(
            f"`backtest ui` is running on {home} already. Stop it, and name all studies at once."
        ) from None


def _format_address(host: str, port: int) -> str:
    if host in ("0.0.0.0", "::"):  # A wildcard address is not valid in a link.
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _validate_port_is_free(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port."
        ) from None


def _resolve_home_and_studies(
    study_files: tuple[Path, ...], out_option_value: Path | None
) -> tuple[Path, list[tuple[Path, Path]]]:
    from backtest_pipeline.cli import escape_control_characters
    from backtest_pipeline.config.loading import load_study
    from backtest_pipeline.defs.deployment.instance import (
        list_registered_studies,
        prepare_instance,
        resolve_dagster_home,
    )
    from backtest_pipeline.reporting.output_files import get_default_output_directory

    if out_option_value and len(study_files) > 1:
        raise InputError("--out names one study's results. Leave it out to open several studies.")
    home = resolve_dagster_home(out_option_value or Path("results/any"))
    studies, registered = [], list_registered_studies(home)
    for file in study_files:
        try:
            study = load_study(file)
        except InputError as error:
            # After a restart, a typo in one study must not keep the others from running.
            matches = [
                entry for entry in registered if file.resolve() in (entry[0], entry[0].parent)
            ]
            if not matches:
                raise
            click.echo(
                f"{file} is stopped until this is fixed: {escape_control_characters(str(error))}",
                err=True,
            )
            studies.append(matches[-1])
            continue
        output_directory = (out_option_value or get_default_output_directory(study)).resolve()
        prepare_instance(home, study, output_directory)
        studies.append((study.file or file, output_directory))
    if not (studies := studies or registered):
        raise InputError("No study has run here yet. Name one: backtest ui study.yaml")
    return home, studies
