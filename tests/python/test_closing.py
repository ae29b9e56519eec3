"""What was started is finished, through collection, closing, forks and the end of the process."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import types
from pathlib import Path

import pytest
from conftest import eventually

import slingrail

MIB = 1 << 20


@pytest.fixture
def paused(start_target):
    """A suspended target, our engine, our MiB of ones, and the target's tensors."""
    target = start_target()
    target.suspend()
    with slingrail.Engine("writer", provider="tcp", timeout="100s") as engine:
        yield target, engine, engine.register(b"\1" * MIB), engine.load(target.metadata)


@pytest.fixture
def run():
    """Starts a script, which is ended with its children if it outlasts the test."""
    started = []

    def start(script, *arguments):
        script = "import multiprocessing, os, sys, threading, slingrail\n" + textwrap.dedent(script)
        command, pipe = [sys.executable, "-W", "ignore", "-c", script, *arguments], subprocess.PIPE
        started.append(subprocess.Popen(command, stdout=pipe, stderr=pipe, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


@pytest.mark.parametrize("closed", ["tensors", "peer", "engine"])
@pytest.mark.parametrize("is_kept", [False, True])
def test_closing_waits_for_a_transfer(paused, closed, is_kept):
    target, engine, local, remote = paused
    kept = [local.write(remote, notify=b"written")][:is_kept]
    threading.Timer(0.3, target.resume).start()
    {"tensors": local, "peer": remote.peer, "engine": engine}[closed].close()
    assert target.state() == ({1}, [b"written"]) and all(it.done() for it in kept)


def test_the_collector_takes_a_whole_engine_and_neither_waits_nor_cuts_anything_off(start_target):
    target = start_target()
    target.suspend()
    for writes in True, False:
        owner = types.SimpleNamespace(engine=slingrail.Engine("w", provider="tcp", timeout="100s"))
        owner.itself, owner.remote = owner, owner.engine.load(target.metadata)
        if writes:
            owner.transfer = owner.engine.register(b"\1" * MIB).write(owner.remote, notify=b"data")
        else:
            owner.remote.peer.notify(b"word")
        del owner
        gc.collect()
    time.sleep(1.5)
    target.resume()
    notes = []
    eventually(lambda: notes.extend(target.state()[1]) or len(notes) == 2)
    assert target.state()[0] == {1} and sorted(notes) == [b"data", b"word"]
    eventually(lambda: not slingrail._process.engines)


@pytest.mark.parametrize("end", ["exit", "with", "child"])
def test_a_process_ends_only_after_its_last_write_and_notification(start_target, run, end):
    target = start_target()
    target.suspend()
    sender = run(
        """
        def main():
            global kept
            engine = slingrail.Engine("sender", provider="tcp", timeout="100s")
            remote = engine.load(bytes.fromhex(sys.argv[1]))
            kept = engine.register(bytes([1]) * (1 << 20)).write(remote)
            remote.peer.notify(b"last")
            print(flush=True)
            if sys.argv[2] == "with":
                with engine:
                    pass
                os._exit(0)

        if sys.argv[2] == "child":
            multiprocessing.get_context("fork").Process(target=main).start()
        else:
            main()
        """,
        target.metadata.hex(),
        end,
    )
    sender.stdout.readline()
    time.sleep(1.5)
    target.resume()
    assert sender.communicate(timeout=120) == (b"", b"") and sender.returncode == 0
    assert target.state() == ({1}, [b"last"])


def test_what_cannot_be_finished_at_exit_is_reported(start_target, run):
    target = start_target()
    target.suspend()
    script = """
        engine = slingrail.Engine("sender", provider="tcp", timeout="500ms")
        remote = engine.load(bytes.fromhex(sys.argv[1]))
        kept = engine.register(bytes(1 << 20)).write(remote)
        remote.peer.notify(b"last")
    """
    log = run(script, target.metadata.hex()).communicate(timeout=120)[1].decode()
    assert "nobody waited for has failed" in log and "1 notifications" in log


@pytest.mark.parametrize("then", ["dropped", "dropped later", "posted again", "waited for"])
def test_a_failure_is_logged_unless_somebody_was_told(paused, caplog, then):
    target, engine, local, remote = paused
    transfer = local.write(remote)
    native = transfer._native
    if then == "dropped":
        del transfer
    target.process.kill()
    eventually(lambda: not native.is_running())
    if then == "dropped later":
        del transfer
    elif then == "posted again":
        transfer.post().cancel()
    elif then == "waited for":
        with pytest.raises(slingrail.PeerLostError):
            transfer.wait()
        engine.close()
        assert "nobody waited" not in caplog.text
        return
    eventually(lambda: "nobody waited for has failed: lost peer" in caplog.text)


def test_ctrl_c_cancels_what_closing_waits_for(paused, caplog):
    _, _, local, remote = paused
    transfer = local.write(remote)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        local.close()
    with pytest.raises(slingrail.CancelledError):
        transfer.done()
    eventually(lambda: "nobody waited for has failed" in caplog.text)


def test_each_thread_that_closes_waits(paused):
    target, engine, local, remote = paused
    transfer, ended = local.write(remote), []

    def close(what):
        what.close()
        ended.append(transfer.done())

    threads = [
        threading.Thread(target=close, args=[it]) for it in (local, local[1:], engine, engine)
    ]
    for thread in threads:
        thread.start()
    time.sleep(0.3)
    assert not ended
    target.resume()
    for thread in threads:
        thread.join()
    assert ended == [True] * 4


def test_a_thread_that_keeps_posting_does_not_keep_a_close_waiting(join):
    local, remote = join(bytearray(MIB), bytes(MIB))
    transfer, errors = local.read(remote), []

    def repeat():
        with pytest.raises(slingrail.CancelledError) as raised:
            while True:
                transfer.wait()
                transfer.post()
        errors.append(raised.value)

    thread = threading.Thread(target=repeat)
    thread.start()
    local.close()
    thread.join()
    assert errors


def test_a_forked_child_drops_its_handles_and_opens_its_own_engine_beside_busy_threads(run):
    script = """
        engine = slingrail.Engine("parent", provider="tcp", timeout="60s", log="debug")
        slingrail._events.logger.disabled = True
        offered, ours = engine.register(b"x" * 4096), engine.register(bytearray(4096))
        metadata = offered.metadata
        remote = engine.load(metadata)
        prepared = ours.read(remote)

        def churn():
            while True:
                with engine.register(bytearray(4096)) as brief:
                    brief.read(remote)

        def child():
            global ours, prepared
            for use in prepared.wait, lambda: ours.read(remote), engine.notifications:
                try:
                    use()
                    sys.exit(1)
                except slingrail.ClosedError as error:
                    assert "forked" in str(error)
            ours.close(), remote.peer.close(), engine.close()
            del ours, prepared
            with slingrail.Engine("child", provider="tcp", timeout="60s") as own:
                own.register(found := bytearray(4096)).read(own.load(metadata)).wait()
            assert found == b"x" * 4096

        threading.Thread(target=churn, daemon=True).start()
        for _ in range(8):
            if not os.fork():
                sys.exit(child())
            assert os.wait()[1] == 0
        ours.read(remote).wait()
        os._exit(0)
    """
    process = run(script)
    assert process.communicate(timeout=120) == (b"", b"") and process.returncode == 0


def test_the_modules_own_thread_takes_no_signal(engines):
    watchers = [it for it in threading.enumerate() if it.name == "slingrail"]
    status = Path(f"/proc/self/task/{watchers[0].native_id}/status").read_text()
    blocked = int(status.split("SigBlk:")[1].split()[0], 16)
    assert all(blocked >> it - 1 & 1 for it in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1))
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
