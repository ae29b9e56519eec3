"""The ways of waiting for a transfer, with a peer that does not answer."""

import asyncio
import logging
import os
import resource
import signal
import sys
import threading

import pytest
from conftest import eventually

import slingrail


@pytest.fixture
def stalled(start_target):
    """A suspended target, our buffer, and a function that starts to read."""
    target, buffer = start_target(), bytearray(1 << 20)
    with slingrail.Engine("reader", provider="tcp", timeout="100s") as engine:
        local, remote = engine.register(buffer), engine.load(target.metadata)
        target.suspend()
        yield target, buffer, lambda: local.read(remote)


def test_a_wait_lets_other_threads_run_and_can_time_out(stalled):
    target, buffer, read = stalled
    transfer = read()
    with pytest.raises(TimeoutError) as raised:
        transfer.wait(0.1)
    assert isinstance(raised.value, slingrail.Error)
    assert not transfer.done()
    threading.Timer(0.2, target.resume).start()
    transfer.wait()
    assert transfer.done() and set(buffer) == {7}


def test_ctrl_c_ends_a_wait_and_the_with_block_cancels(stalled):
    target, buffer, read = stalled
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt), read() as transfer:
        transfer.wait()
    with pytest.raises(slingrail.CancelledError):
        transfer.done()
    assert set(buffer) == {0}
    target.resume()
    transfer.post().wait()
    assert set(buffer) == {7}


def test_many_can_be_awaited_while_the_loop_goes_on(stalled):
    target, buffer, read = stalled

    async def main():
        transfers, threads = [read() for _ in range(100)], threading.active_count()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(transfers[0], 0.05)
        everything = asyncio.gather(*transfers)
        await asyncio.sleep(0.1)
        assert not everything.done() and threading.active_count() == threads
        target.resume()
        await everything
        target.suspend()
        asyncio.get_running_loop().call_later(0.05, target.process.kill)
        with pytest.raises(slingrail.PeerLostError, match='"target"'):
            await read()

    asyncio.run(main())
    assert set(buffer) == {7}


def test_a_notification_follows_its_bytes(engines, join):
    sink = bytearray(4)
    local, remote = join(b"data", sink)
    local.write(remote, notify=b"first")
    assert engines[1].notifications(timeout=60) == [("a", b"first")] and sink == b"data"
    remote.peer.notify(b"second")
    assert engines[1].notifications(timeout=None) == [("a", b"second")]
    assert engines[1].notifications(timeout=0.01) == []


def test_a_receiver_that_never_collects_keeps_the_newest_and_warns_once(caplog):
    settings = {"provider": "shm", "notification_limit": "4KiB"}
    with slingrail.Engine("a", **settings) as a:
        local = a.register(b"x")

        def flood(receiver):
            sink = receiver.register(bytearray(1))
            transfer = local.write(a.load(sink.metadata), post=False)
            for number in range(1000):
                transfer.post(b"%d" % number).wait()

        with (
            slingrail.Engine("b", **settings) as b,
            pytest.raises(slingrail.NotificationsFullError),
        ):
            flood(b)
        with slingrail.Engine("b", notification_overflow="drop_oldest", **settings) as b:
            flood(b)
            kept = [int(it.message) for it in b.notifications()]
    assert len(kept) > 40 and kept == list(range(1000 - len(kept), 1000))
    eventually(lambda: caplog.text.count("the oldest are dropped") == 1)


def test_the_log_goes_to_logging_at_the_loggers_level(caplog):
    slingrail.Engine("quiet", provider="shm").close()
    with caplog.at_level(logging.INFO, "slingrail"):
        slingrail.Engine("100% loud", provider="shm").close()
    eventually(lambda: 'engine "100% loud" has' in caplog.text)
    assert "quiet" not in caplog.text and caplog.records[0].levelname == "INFO"


def test_handles_that_outlive_their_engine_raise(engines, join):
    local, remote = join(bytearray(1), b"x")
    transfer = local.read(remote, post=False)
    engines[0].close()
    for use in (
        lambda: transfer.post().wait(),
        lambda: remote.peer.notify(b""),
        engines[0].notifications,
    ):
        with pytest.raises(slingrail.ClosedError):
            use()


def test_a_wait_for_notifications_sleeps_until_one_arrives(engines):
    a, b = engines
    peer = a.connect(b.metadata)
    threading.Timer(0.5, peer.notify, [b"late"]).start()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    assert b.notifications(timeout=None) == [("a", b"late")]
    # Naps of a millisecond would make that hundreds.
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before < 100


def test_notifications_can_be_awaited_and_a_cancelled_task_loses_none(engines):
    a, b = engines
    peer = a.connect(b.metadata)

    async def main():
        for _ in range(3):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(b.next_notifications(), 0.01)
        tasks, found = [asyncio.create_task(b.next_notifications()) for _ in range(2)], []
        for message in b"one", b"two":
            await asyncio.sleep(0.01)
            peer.notify(message)
            [done], tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            found += done.result()
        return found

    assert asyncio.run(main()) == [("a", b"one"), ("a", b"two")]


def test_closing_ends_the_waits_for_notifications(engines):
    engine = engines[0]

    async def main():
        waits = engine.next_notifications(), asyncio.to_thread(engine.notifications, None)
        threading.Timer(0.2, engine.close).start()
        return await asyncio.gather(*waits, return_exceptions=True)

    assert [type(it) for it in asyncio.run(main())] == [slingrail.ClosedError] * 2


def test_an_interrupted_wait_loses_no_notification(engines):
    a, b = engines
    peer, sent = a.connect(b.metadata), [b"%d" % number for number in range(500)]

    class Interrupt(Exception):
        pass

    def raise_after_the_native_call(_frame, event, function):
        if event == "c_return" and function.__name__ == "notifications":
            raise Interrupt

    for message in sent:
        peer.notify(message)
    a._native.flush()
    sys.setprofile(raise_after_the_native_call)
    with pytest.raises(Interrupt):
        b.notifications(timeout=60)
    peer.notify(b"later")
    found = b.notifications() + b.notifications(timeout=60)
    assert [it.message for it in found] == [*sent, b"later"]


def test_a_log_handler_that_blocks_holds_up_no_await():
    entered, release = threading.Event(), threading.Event()

    class Blocks(logging.Handler):
        def emit(self, _):
            entered.set()
            release.wait(120)

    async def main():
        threading.Timer(0.05, own.notify, [b"awaited"]).start()
        return await asyncio.wait_for(other.next_notifications(), 60)

    settings = {"notification_limit": "4KiB", "notification_overflow": "drop_oldest"}
    with (
        slingrail.Engine("full", provider="shm", **settings) as full,
        slingrail.Engine("other", provider="shm") as other,
    ):
        peer, own = other.connect(full.metadata), other.connect(other.metadata)
        logging.getLogger("slingrail").addHandler(handler := Blocks())
        try:
            for _ in range(100):
                peer.notify(bytes(100))
                other._native.flush()
            assert entered.wait(60)
            assert asyncio.run(main()) == [("other", b"awaited")]
        finally:
            release.set()
            logging.getLogger("slingrail").removeHandler(handler)
