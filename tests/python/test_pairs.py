"""Lists of pairs in one transfer, and waiting for many transfers."""

import numpy as np
import pytest

import slingrail


def test_views_of_several_registrations_move_with_one_notification(engines):
    a, b = engines
    q, kv = np.arange(32.0).reshape(4, 8), np.arange(100.0, 164).reshape(8, 8)
    fused, norm = np.zeros((8, 8)), np.zeros(8)
    offered = b.register({"q": q, "kv": kv})
    theirs, ours = a.load(offered.metadata), a.register(fused)
    pairs = [
        (ours[:4], theirs.select("q")),
        (ours[4:], theirs.select("kv")[::2]),
        (a.register(norm), theirs.select("kv")[:, -1]),
    ]
    transfer = a.read(pairs, notify=b"fused")
    transfer.wait()
    assert transfer.nbytes == fused.nbytes + norm.nbytes
    assert (fused == np.concatenate([q, kv[::2]])).all() and (norm == kv[:, -1]).all()
    assert b.notifications(timeout=60) == [("a", b"fused")]
    fused[:] = -1
    a.write(iter(pairs[:2])).wait()
    assert (q == -1).all() and (kv[::2] == -1).all() and (kv[1::2] > 0).all()
    assert not b.notifications()


def test_a_list_that_does_not_fit_moves_nothing(engines):
    a, b = engines
    data, offered, own = np.zeros(8), b.register({"w": np.arange(1.0, 9)}), a.register(np.ones(8))
    ours, theirs = a.register({"mine": data}), a.load(offered.metadata)
    with pytest.raises(slingrail.MismatchError, match="mine"):
        a.read([(ours[:4], theirs[:4]), (ours[4:], theirs[:3])])
    with pytest.raises(slingrail.ArgumentError, match="share memory"):
        a.read([(ours[:5], theirs[:5]), (ours[3:], theirs[:5])])
    with pytest.raises(slingrail.ArgumentError, match="one peer"):
        a.read([(ours[:4], theirs[:4]), (ours[4:], a.load(own.metadata)[4:])])
    with pytest.raises(slingrail.ArgumentError, match="another engine"):
        b.read([(ours, theirs)])
    with pytest.raises(slingrail.ArgumentError, match="empty"):
        a.read([])
    for wrong in (None, ours, [ours], [(theirs, ours)], [(ours, data)]):
        with pytest.raises(slingrail.ArgumentTypeError):
            a.read(wrong)
    assert not data.any()


def test_wait_all_raises_a_failure_once_the_others_have_ended(engines):
    a, b = engines
    closed, offered = b.register(np.ones(8)), b.register(np.ones(1 << 20))
    gone, theirs, data = a.load(closed.metadata), a.load(offered.metadata), np.zeros(1 << 20)
    closed.close()
    transfers = [a.register(np.zeros(8)).read(gone), a.register(data).read(theirs)]
    with pytest.raises(slingrail.RefusedError):
        slingrail.wait_all(transfers)
    assert transfers[1].done() and data.all()
    with pytest.raises(slingrail.ArgumentTypeError):
        slingrail.wait_all(transfers[1])


def test_wait_all_times_out_and_the_transfers_go_on(start_target):
    target, data = start_target(), np.zeros((2, 1 << 19), np.uint8)
    with slingrail.Engine("a", provider="tcp", timeout="60s") as engine:
        ours, theirs = engine.register(data), engine.load(target.metadata)[: 1 << 19]
        target.suspend()
        transfers = [ours[at].read(theirs) for at in range(2)]
        with pytest.raises(slingrail.WaitTimeoutError):
            slingrail.wait_all(transfers, timeout=0.1)
        target.resume()
        slingrail.wait_all(transfers)
    assert (data == 7).all()
