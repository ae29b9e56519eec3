"""A target that is suspended while writes wait for it, and wakes after they have been given up."""

import time
from collections.abc import Callable

import pytest
from rig import memory
from rig.agent import NixlError
from rig.lab import Lab
from rig.memory import KIB, MIB, Buffer
from rig.transfers import Transfer, check_one, scattered, whole

SIZE = 2 * MIB
Buffers = Callable[..., tuple[Buffer, Buffer]]

# The way, the memory, and the pieces. Each needs the target's threads.
CASES = {
    "tcp, small": ("tcp", "host", whole(4 * KIB)),
    "tcp, direct": ("tcp", "host", whole(SIZE)),
    "tcp, packed": ("tcp", "host", scattered(SIZE, 1021)),
    "tcp, staged": ("tcp", "gpu", whole(SIZE)),
    "host, packed": ("host", "host", scattered(SIZE, 1021)),
    "host, staged": ("host", "gpu", whole(SIZE)),
    "shm": ("shm", "gpu", whole(SIZE)),
    "cxi, packed": ("cxi", "host", scattered(SIZE, 257)),
    "cxi, packed for a GPU": ("cxi", "gpu", scattered(SIZE, 257)),
    "cxi, from GPU to GPU": ("cxi", "gpus", scattered(SIZE, 257)),
}


def start(lab: Lab, way: str, kinds: str, **options: str) -> Buffers:
    """Gives a function that makes a buffer in each of two new agents."""
    if way == "cxi" or kinds != "host":
        lab.simulate("cxi" if way == "cxi" else "rocm")
    if way == "shm":
        options["gpu_path"] = "direct"
    agents = lab.pair("tcp" if way == "tcp" else "host", **options)
    ours = memory.on_gpu if kinds == "gpus" else memory.on_host
    theirs = memory.on_host if kinds == "host" else memory.on_gpu

    def buffers(size: int = SIZE) -> tuple[Buffer, Buffer]:
        made = ours(agents[0], size).register(), theirs(agents[1], size).register()
        agents[0].meet(agents[1])
        return made

    return buffers


def suspend_after(transfer: Transfer) -> bytes:
    """Opens its lanes, and stops the target once that sleeps. Gives what the sink then holds."""
    transfer.check()
    before = transfer.sink.scramble().contents()
    time.sleep(0.2)
    transfer.target.suspend()
    return before


@pytest.mark.parametrize("ending", ["release", "timeout"])
@pytest.mark.parametrize("case", CASES)
def test_nothing_lands_of_a_write_that_was_given_up(lab: Lab, case: str, ending: str) -> None:
    way, kinds, pieces = CASES[case]
    buffers = start(lab, way, kinds, timeout="3s" if ending == "timeout" else "60s")
    local, remote = buffers()
    initiator, target = local.agent, remote.agent
    transfer = Transfer("WRITE", local, remote, pieces)
    before = suspend_after(transfer)

    if ending == "release":
        initiator.notify(target, b"before")
        transfer.post(b"never").let_it_start()
        initiator.notify(target, b"after")
        transfer.release()
        target.resume()
        assert [note for _, note in target.notifications(2)] == [b"before", b"after"]
    else:
        with pytest.raises(NixlError):
            transfer.post(b"never").wait()
        target.resume()
    # By then the target has read all that waited, on every lane.
    Transfer("WRITE", *buffers(), pieces).check()
    check_one(*buffers(4 * KIB))
    remote.assert_holds(before)


@pytest.mark.parametrize("case", CASES)
def test_a_write_that_is_still_wanted_lands_whole(lab: Lab, case: str) -> None:
    way, kinds, pieces = CASES[case]
    transfer = Transfer("WRITE", *start(lab, way, kinds)(), pieces)
    transfer.check().expect().target.suspend()
    transfer.post(b"done").let_it_start()
    time.sleep(0.3)
    transfer.target.resume()
    transfer.wait()
    transfer.verify()
    assert transfer.target.notifications(1) == [(transfer.agent.name, b"done")]
    assert not [line for line in transfer.agent.warnings() if "lane" in line]


@pytest.mark.parametrize("case", ["tcp, direct", "tcp, packed", "host, packed"])
def test_notifications_outlive_a_sender_that_left_writes_behind(lab: Lab, case: str) -> None:
    way, kinds, pieces = CASES[case]
    transfer = Transfer("WRITE", *start(lab, way, kinds, timeout="3s")(), pieces)
    before = suspend_after(transfer)
    notes = [b"%d" % number for number in range(8)]
    for note in notes:
        transfer.agent.notify(transfer.target, note)
    transfer.post(b"never").let_it_start()
    transfer.agent.finish()

    transfer.target.resume()
    assert [note for _, note in transfer.target.notifications(len(notes))] == notes
    transfer.sink.assert_holds(before)
