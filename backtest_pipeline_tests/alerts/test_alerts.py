import json
import logging
import time
from types import SimpleNamespace

import pytest
import requests
import time_machine

from backtest_pipeline.alerts.outbox import CheckOutcome, deliver_alerts, open_outbox
from backtest_pipeline.alerts.receivers import RECEIVERS_VARIABLE
from backtest_pipeline.storage.store import Store
from backtest_pipeline_tests.receiver import MailServer, Receiver

DAY_SECONDS = 86_400
RUN_URL = "http://127.0.0.1:3000/runs/1"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.delenv(RECEIVERS_VARIABLE, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("apprise.URLBase.throttle", lambda *_, **__: None)
    return Store(tmp_path)


@pytest.fixture
def clock():
    with time_machine.travel(time.time(), tick=False) as traveller:
        yield traveller


def record_outcomes(store, finding, origins=("2024-04-08T0600",)):
    outcomes = [
        CheckOutcome(f"leak {origin}", "no_leakage", origin, finding, str(finding)[:10])
        for origin in origins
    ]
    with open_outbox(store) as queue:
        queue.record_outcomes("shops", outcomes, RUN_URL)


def read_alert_log(store):
    return [json.loads(line) for line in (store.out / "alerts.jsonl").read_text().splitlines()]


def list_received_findings(receiver):
    return [message["message"].splitlines()[3] for message in receiver.messages]


def test_fifty_origins_give_one_alert_and_a_failure_alerts_again_only_after_a_pass(store):
    origins = [f"origin {n:02}" for n in range(50)]
    for finding in ("rain leaks", "rain leaks still", None, "rain leaks again"):
        record_outcomes(store, finding, origins)
    assert deliver_alerts(store) == deliver_alerts(store) == []
    first, second = read_alert_log(store)
    assert first["body"] == (
        f"Study: shops\n\nno_leakage failed at 50 origins, origin 00 to origin 49:\nrain leaks"
        f"\n\n{RUN_URL}"
    )
    assert "again" in second["body"]


def test_each_receiver_gets_an_alert_once_and_its_url_shows_nowhere(store, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    with Receiver() as working, Receiver(up=False) as flaky:
        monkeypatch.setenv(RECEIVERS_VARIABLE, f"{working.url} {flaky.url}")
        record_outcomes(store, "rain leaks")
        (problems,), _ = deliver_alerts(store), deliver_alerts(store)
        stored_texts = [file.read_text() for file in store.out.rglob("*.json*")]
        flaky.is_up = True
        assert deliver_alerts(store) == deliver_alerts(store) == []
    assert list_received_findings(working) == list_received_findings(flaky) == ["rain leaks"]
    assert "not yet delivered to receiver 2: 1" in problems
    assert Receiver.SECRET not in "".join(
        [caplog.text, problems, *stored_texts, json.dumps(read_alert_log(store))]
    )


def test_a_permanently_rejected_alert_blocks_no_later_one(store, monkeypatch):
    with Receiver(accepts=lambda message: "rain" not in message["message"]) as picky:
        monkeypatch.setenv(RECEIVERS_VARIABLE, picky.url)
        for finding in ("rain leaks", "wind leaks"):
            record_outcomes(store, finding)
            deliver_alerts(store)
    assert list_received_findings(picky) == ["wind leaks"]


def test_a_failing_email_address_causes_no_lost_or_duplicate_alert_for_the_other(
    store, monkeypatch
):
    with MailServer("desk@shops.test") as mail:
        monkeypatch.setenv(RECEIVERS_VARIABLE, mail.build_url("left@shops.test", "desk@shops.test"))
        for finding in ("rain leaks", "rain leaks", "wind leaks"):
            record_outcomes(store, finding)
            (problems,) = deliver_alerts(store)
    first, second = mail.mailboxes["desk@shops.test"]
    assert first["Subject"] == "shops: no_leakage failed"
    assert b"wind leaks" in b"".join(p.get_payload(decode=True) or b"" for p in second.walk())
    assert "not yet delivered to receiver 1 (left@shops.test): 2" in problems


@pytest.mark.slow
def test_a_webhook_that_takes_five_seconds_gets_an_alert_once(store, monkeypatch):
    with Receiver(accepts=lambda _: time.sleep(5) or True) as slow:
        monkeypatch.setenv(RECEIVERS_VARIABLE, slow.url)
        record_outcomes(store, "rain leaks")
        assert deliver_alerts(store) == deliver_alerts(store) == []
    assert list_received_findings(slow) == ["rain leaks"]


def test_retries_back_off_and_abandoning_a_receiver_alerts_the_others_once(
    store, monkeypatch, clock
):
    with Receiver() as working, Receiver(up=False) as dead:
        monkeypatch.setenv(RECEIVERS_VARIABLE, f"{working.url},{dead.url}")
        record_outcomes(store, "rain leaks")
        for _ in range(40):  # ten minutes of the sensor: tries after 0, 15, 30, 75, 180 and 405 s
            deliver_alerts(store, back_off=True)
            clock.shift(15)
        assert dead.rejected_count == 6
        for _ in range(12):
            clock.shift(DAY_SECONDS)
            problems = deliver_alerts(store, back_off=True)
        assert problems == [f"{RECEIVERS_VARIABLE}: gave up on receiver 2. See alerts.jsonl."]
        dead.is_up = True
        record_outcomes(store, "wind leaks")
        assert deliver_alerts(store, back_off=True) == []
    first, notice, last = list_received_findings(working)
    assert (first, last, list_received_findings(dead)) == (
        "rain leaks",
        "wind leaks",
        ["wind leaks"],
    )
    assert 'gave up sending "shops: no_leakage failed" to receiver 2' in notice
    assert len(read_alert_log(store)) == 3


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_process_without_a_receiver_leaves_its_alerts_waiting(store, monkeypatch, has_its_own):
    with Receiver(up=False) as offline_receiver, Receiver() as second_receiver:
        monkeypatch.setenv(RECEIVERS_VARIABLE, offline_receiver.url)
        record_outcomes(store, "rain leaks")
        deliver_alerts(store)
        monkeypatch.setenv(RECEIVERS_VARIABLE, second_receiver.url * has_its_own)
        assert deliver_alerts(store) == []
        monkeypatch.setenv(RECEIVERS_VARIABLE, offline_receiver.url)
        offline_receiver.is_up = True
        deliver_alerts(store)
    assert list_received_findings(offline_receiver) == ["rain leaks"]


def test_a_first_receiver_gets_the_recent_alerts_and_not_the_old(store, monkeypatch, clock):
    for finding, days in {"rain leaks": 30, "wind leaks": 6}.items():
        record_outcomes(store, finding)
        deliver_alerts(store)
        clock.shift(days * DAY_SECONDS)
    with Receiver() as first:
        monkeypatch.setenv(RECEIVERS_VARIABLE, first.url)
        deliver_alerts(store)
    assert list_received_findings(first) == ["wind leaks"]
    assert len(read_alert_log(store)) == 2


@pytest.mark.parametrize("between", [" ", ",", ", ", ";", "\n"])
def test_a_mistyped_url_is_pointed_out_before_any_alert_needs_it(store, monkeypatch, between):
    monkeypatch.setenv(RECEIVERS_VARIABLE, f"json://127.0.0.1/desk{between}jsn://127.0.0.1/night")
    (problems,) = deliver_alerts(store)
    assert "receiver 2 is not a URL" in problems and "night" not in problems


def test_a_damaged_outbox_is_an_alert_and_stops_no_other(store):
    (store.root / "outbox.json").write_text('{"waiting": [{"id')
    record_outcomes(store, "rain leaks")
    deliver_alerts(store)
    lost, leak = read_alert_log(store)
    assert "outbox.json was damaged" in lost["body"] and "rain leaks" in leak["body"]


@pytest.mark.parametrize(
    ("url", "field", "limit"),
    [
        (f"discord://{'1' * 18}/{'t' * 64}", "content", 2000),
        (f"tgram://123456789:{'t' * 35}/42", "text", 4096),
    ],
)
def test_a_long_alert_fits_the_service_and_keeps_its_links(store, monkeypatch, url, field, limit):
    posted = []

    def request(_session, data, **_):
        posted.append(json.loads(data)[field])
        return SimpleNamespace(status_code=200, content=b'{"ok": true}', headers={}, text="")

    # Nothing leaves this process.
    monkeypatch.setattr(requests.Session, "request", request)
    monkeypatch.setenv(RECEIVERS_VARIABLE, url)
    links = [f"http://127.0.0.1:3000/assets/shops/check{n}" for n in range(8)]
    with open_outbox(store) as queue:
        long = [CheckOutcome(link, link[-6:], "Monday", "a < b " * 200, "", link) for link in links]
        queue.record_outcomes("shops", long, RUN_URL)
    assert deliver_alerts(store) == []
    (text,) = posted
    assert limit / 3 < len(text) <= limit
    assert all(link in text for link in [*links, RUN_URL])
