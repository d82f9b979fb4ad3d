from contextlib import nullcontext

import dagster as dg
import pytest
import sqlalchemy as sa

from backtest_pipeline.defs.deployment.event_log import cache_event_log_connections
from backtest_pipeline.defs.deployment.instance import open_instance


@pytest.mark.parametrize(
    ("keep", "few"), [(cache_event_log_connections, True), (nullcontext, False)]
)
def test_events_need_no_new_connection_and_another_reader_sees_them_at_once(tmp_path, keep, few):
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}")
    connections = []

    def count_connection(*_):
        connections.append(1)

    with open_instance(tmp_path) as instance, open_instance(tmp_path) as reader:
        with keep(instance):
            instance.report_runless_asset_event(dg.AssetMaterialization("first"))
            sa.event.listen(sa.pool.Pool, "connect", count_connection)
            for _ in range(10):
                instance.report_runless_asset_event(dg.AssetMaterialization("a"))
            sa.event.remove(sa.pool.Pool, "connect", count_connection)
            assert len(reader.fetch_materializations(dg.AssetKey("a"), 99).records) == 10
        assert (len(connections) < 10) is few
    assert not list(tmp_path.rglob("*.db-wal"))
