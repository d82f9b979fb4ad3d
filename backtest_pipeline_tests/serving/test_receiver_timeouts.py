import time

import apprise

from backtest_pipeline.alerts import receivers
from backtest_pipeline_tests.receiver import Receiver


def test_rto_outlasts_the_overall_timeout_of_apprise(monkeypatch):
    """Both 60-second limits are scaled down to 0.1 seconds."""
    monkeypatch.setattr(apprise.AppriseAsset, "_service_timeout", 0.1)
    monkeypatch.setattr(receivers, "_BASE_DELIVERY_TIMEOUT", 0.1)
    with Receiver(accepts=lambda _: time.sleep(1) or True) as server:
        monkeypatch.setenv(
            receivers.RECEIVERS_VARIABLE, f"{server.url}?rto=20&cto=0.5 {server.url}?rto=0.2"
        )
        delivered = [receiver.send("title", "body") for receiver in receivers.load_receivers()]
    assert delivered == [True, False]


def test_rto_is_the_timeout_of_an_smtp_connection(monkeypatch):
    timeouts = []

    def refuse_connection(*_, timeout, **__):
        timeouts.append(timeout)
        raise ConnectionRefusedError

    monkeypatch.setattr("smtplib.SMTP", refuse_connection)
    url = "mailto://127.0.0.1?from=forecasts@shops.test&to=ann@shops.test&rto=120"
    monkeypatch.setenv(receivers.RECEIVERS_VARIABLE, url)
    (receiver,) = receivers.load_receivers()
    assert not receiver.send("title", "body")
    assert timeouts == [120]
