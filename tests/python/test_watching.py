"""`slingrail metrics` and `slingrail top`, on engines with a known workload."""

import os
import re
import subprocess
import urllib.error
import urllib.request

import numpy as np
import pytest
from conftest import eventually

import slingrail
from slingrail.weights import Publisher, Subscriber

HOSTILE = 'peer "x"\\\n\x1b[2J\u202e} 1'
ESCAPED = r"peer \"x\"\\\n\\u{1b}[2J\\u{202e}} 1"


def run(*arguments):
    return subprocess.check_output(["slingrail", *arguments], text=True, timeout=120)


def checked(text):
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    return text


def total(text, name, *labels):
    lines = [line for line in text.splitlines() if re.match(f"slingrail_{name}[{{ ]", line)]
    return sum(float(line.split()[-1]) for line in lines if all(it in line for it in labels))


@pytest.fixture
def workload(start_target):
    """Five whole writes, 1,000 scattered bytes read and 100 written, one cancelled and one failed."""
    target, doomed = start_target(HOSTILE), start_target(HOSTILE)
    with slingrail.Engine("worker", provider="tcp") as engine:
        local = engine.register(np.zeros(1 << 20, np.uint8))
        remote, lost = engine.load(target.metadata), engine.load(doomed.metadata)
        for _ in range(5):
            local.write(remote, notify=b"").wait()
        local.read(remote, np.arange(0, 2000, 2)).wait()
        local.write(remote, np.arange(0, 200, 2)).wait()
        doomed.suspend()
        local.read(lost).cancel()
        doomed.process.kill()
        with pytest.raises(slingrail.PeerLostError):
            local.read(lost).wait()
        yield target, local, remote


def test_the_counters_agree_with_the_workload(workload):
    target, local, remote = workload
    text, ours = checked(run("metrics")), f'engine="worker",pid="{os.getpid()}"'
    assert total(text, "engines") == 2
    for scope in ("rail", "peer"):
        assert total(text, f"{scope}_bytes_total", ours, 'path="direct"') == 5 << 20
        assert total(text, f"{scope}_bytes_total", ours, 'path="packed"') == 1100
    for outcome, count in [("done", 7), ("cancelled", 1), ("failed", 1)]:
        assert total(text, "transfers_total", ours, outcome) == count
        assert (
            total(text, "peer_transfers_total", f'peer="{ESCAPED}"', f'outcome="{outcome}"')
            == count
        )
    assert total(text, "transfer_duration_seconds_count") == 7
    assert total(text, "transfer_duration_seconds_bucket", 'le="68.719476736"') == 7
    assert total(text, "notifications_waiting", f'engine="{ESCAPED}"') == 5
    served = "rail_served_bytes_total", f'engine="{ESCAPED}"'
    assert [total(text, *served, f'operation="{it}"') for it in ("read", "write")] == [1000, 100]
    assert total(text, "initiators", f'engine="{ESCAPED}"') == 1
    # Of the two peers with that name, one is up.
    assert (total(text, "peer_up"), total(text, "lost_peers_total", ours)) == (1, 1)
    assert total(text, "engine_info", ours, f'host="{os.uname().nodename}"', 'process="python') == 1
    # Keys, secrets and addresses are all far longer.
    assert "\x1b" not in text and not re.search(
        r"(?<![.\d])\d{10}", text + run("metrics", "--json")
    )

    (up,) = re.findall(f'slingrail_engine_up.*pid="{target.process.pid}".*}}', text)
    target.suspend()
    with local.read(remote), local.read(remote):
        text = checked(run("metrics"))
    assert (total(text, "running_transfers"), total(text, "running_bytes")) == (2, 2 << 20)
    assert f'engine="{ESCAPED}"' in up and f"{up} 0\n" in text


def test_top_shows_rates_and_keeps_names_as_text(workload):
    target, local, remote = workload
    command = ["slingrail", "top", "--interval", "500ms"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as top:
        while top.poll() is None:
            local.read(remote).wait()
        text = top.stdout.read()
    assert re.search(
        r"transfers: [1-9]\d*/s, p50 [\d.]+.?s, p99 [\d.]+.?s;.* 1 failed, 1 cancelled", text
    )
    assert re.search(r"rail  \S+ +[\d.]+ [MG]B/s .* (direct|packed)", text)
    assert "as a target: 1 initiator; 1.0 kB read, 100 B written" in text
    assert r"\n\u{1b}[2J\u{202e}" in text and text.replace("\n", "").isprintable()
    target.suspend()
    assert f"process {target.process.pid} does not answer" in run("top", "--interval", "10ms")


def listening():
    return subprocess.check_output(["ss", "-Hltun"], text=True)


def test_metrics_are_served_only_when_asked_for():
    before = listening()
    assert total(checked(run("metrics")), "engines") == 0 and "No engine" in run("top")
    assert run("top", "--json", "--count", "3", "--interval", "10ms").count('"engines"') == 3
    with slingrail.Engine("quiet", provider="shm"):
        assert listening() == before
        command = ["slingrail", "metrics", "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = server.stderr.readline().split()[-1]
                with urllib.request.urlopen(url, timeout=60) as answer:
                    assert total(checked(answer.read().decode()), "engine_up", "quiet") == 1
                with pytest.raises(urllib.error.HTTPError, match="404"):
                    urllib.request.urlopen(url + "/other", timeout=60)
            finally:
                server.kill()


def test_weights_show_their_version_lag_and_sources_and_no_engine_of_their_own(tmp_path):
    a, b = (slingrail.Engine(it, provider="shm") for it in (HOSTILE, "sampler"))
    with a, b:
        publisher = Publisher(a, {"w": np.ones(1 << 20, np.uint8)}, tmp_path, name="actor")
        subscriber = Subscriber(b, {"w": np.zeros(1 << 20, np.uint8)}, tmp_path, name="actor")
        assert "subscriber of actor: no version\n" in run("top", "--interval", "10ms")
        publisher.publish(5)
        subscriber.pull(timeout=120)
        publisher.publish(7)
        eventually(lambda: total(run("metrics"), "weights_lag", 'role="subscriber"') == 2)
        text, ours = checked(run("metrics")), ('engine="sampler"', 'weights="actor"')
        assert total(text, "engines") == 2
        assert total(text, "weights_version", 'role="publisher"') == 7
        assert total(text, "weights_version", *ours) == 5
        assert total(text, "weights_delivered_bytes_total", *ours) > 0
        assert total(text, "weights_sent_bytes_total", *ours) > 0
        assert total(text, "weights_source", *ours, f'source="{ESCAPED}"') == 1
        text = run("top", "--interval", "10ms")
        assert "publisher 0 of actor: version 7, lag 0\n" in text
        assert "subscriber of actor: version 5, lag 2; from peer " in text
        assert "(weights)" not in text and text.replace("\n", "").isprintable()
        subscriber.close()
        assert 'role="subscriber"' not in run("metrics")
