"""backtest schema"""

import click


@click.command()
def schema() -> None:
    """Print the study file's JSON Schema, for editors."""
    from backtest_pipeline.config.json_schema import generate_schema_text

    click.echo(generate_schema_text(), nl=False)
