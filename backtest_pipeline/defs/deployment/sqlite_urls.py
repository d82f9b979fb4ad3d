"""Importing this module makes Dagster percent-encode the paths in its SQLite URLs.

SQLAlchemy decodes `%20` in a URL's path and ends the path at `?`, but Dagster inserts the path
verbatim. `INSTANCE_CLASS` in `dagster.yaml` makes each of Dagster's processes import this module
before it opens a database.
"""

from pathlib import Path

import dagster as dg
import sqlalchemy
from dagster._core.instance.ref import InstanceRef
from dagster._core.storage.event_log.sqlite import sqlite_event_log
from dagster._core.storage.runs.sqlite import sqlite_run_storage
from dagster._core.storage.schedules.sqlite import sqlite_schedule_storage


class QuotedPathInstance(dg.DagsterInstance):
    """The `instance_class` that `dagster.yaml` names. Only the import of its module matters."""

    @classmethod
    def config_schema(cls) -> dict[str, object]:
        return {}

    config_defaults = staticmethod(InstanceRef.config_defaults)


INSTANCE_CLASS = {"module": __name__, "class": QuotedPathInstance.__name__}


def build_sqlite_url(base_dir: str, db_name: str) -> str:
    """Return the URL of the database `db_name` in `base_dir`. The signature is Dagster's."""
    path = Path(base_dir, f"{db_name}.db").absolute()
    return str(sqlalchemy.URL.create("sqlite", database=path.as_posix()))


for _module in (sqlite_event_log, sqlite_run_storage, sqlite_schedule_storage):
    vars(_module)["create_db_conn_string"] = build_sqlite_url
