"""Once a request, a peer or a region is given up, its memory is left alone, whoever wakes later."""

import pytest
from rig import memory
from rig.agent import NixlError
from rig.memory import MIB
from rig.transfers import (
    OPERATIONS,
    Transfer,
    check_one,
    endless,
    scattered,
    start_endless,
    whole,
)
from rig.waiting import SHORT_TIMEOUT

SIZE = 2 * MIB
MARK = b"\xa5" * 64


@pytest.fixture(params=["tcp", "host", "gpu-shm", "gpu-tcp"])
def start(request, lab):
    """Makes two agents, and a function that gives a fresh pair of their buffers."""
    has_gpu = request.param.startswith("gpu")
    if has_gpu:
        lab.simulate("rocm")

    def start_pair(**options):
        if request.param == "gpu-shm":
            options["gpu_path"] = "direct"
        agents = lab.pair("tcp" if request.param.endswith("tcp") else "host", **options)
        kinds = [memory.on_gpu if has_gpu else memory.on_host] * 2
        # Two GPUs would map each other, which test_mapping.py covers.
        if request.param == "gpu-shm":
            kinds[0] = memory.on_host

        def buffers(size=SIZE):
            made = [kind(agent, size).register() for kind, agent in zip(kinds, agents, strict=True)]
            agents[0].meet(agents[1])
            return made

        return *agents, buffers

    return start_pair


def marking(buffer):
    """The call with which an application reuses a buffer, and what it then holds."""
    marks = MARK[:1] * buffer.total
    return ("store", buffer.whole, marks), marks


@pytest.mark.parametrize("ending", ["release", "remove", "deregister"])
def test_local_memory_is_left_alone_although_a_suspended_peer_wakes(start, ending):
    initiator, target, buffers = start()
    for operation in OPERATIONS:
        for pieces in (endless(SIZE), scattered(SIZE, 1021)):
            local, remote = buffers()
            Transfer(operation, local, remote, whole(SIZE)).check()
            remote.scramble()
            target.suspend()
            transfer = Transfer(operation, local, remote, pieces).post(b"never")
            transfer.let_it_start()
            give_up = {
                "release": ("on_request", "release_xfer_handle", transfer.number),
                "remove": ("nixl", "remove_remote_agent", target.name),
                "deregister": ("deregister", local.range),
            }
            reuse, marks = marking(local)
            initiator.in_one_go(give_up[ending], reuse)

            target.resume()
            check_one(*buffers(4096))
            local.assert_holds(marks)
            assert MARK not in remote.contents()


def test_local_memory_is_left_alone_after_a_timeout(start):
    initiator, target, buffers = start(timeout=f"{SHORT_TIMEOUT}s")
    (sink, source), (ours, theirs) = buffers(), buffers()
    check_one(sink, source)
    target.suspend()
    transfers = [
        Transfer("READ", sink, source, whole(MIB) + scattered(SIZE, 1021)).post(b"never"),
        Transfer("WRITE", ours, theirs, whole(MIB) + scattered(SIZE, 1021)).post(b"never"),
    ]
    for transfer in transfers:
        with pytest.raises(NixlError, match="Backend"):
            transfer.wait()
    reuse, marks = marking(sink)
    initiator.in_one_go(reuse, marking(ours)[0])

    target.resume()
    check_one(*buffers(4096))
    sink.assert_holds(marks)
    assert MARK not in theirs.contents()


def test_a_release_in_full_flow_stops_the_bytes(start):
    initiator, _, buffers = start()
    local, remote = buffers()
    transfer = start_endless("READ", local, remote)
    reuse, marks = marking(local)
    initiator.in_one_go(("on_request", "release_xfer_handle", transfer.number), reuse)
    check_one(*buffers(4096))
    local.assert_holds(marks)


@pytest.mark.parametrize("writer", ["running", "suspended"])
def test_deregistration_stops_writes_that_are_arriving(start, writer):
    initiator, target, buffers = start(
        **{"timeout": f"{SHORT_TIMEOUT}s"} if writer == "suspended" else {}
    )
    local, remote = buffers()
    transfer = start_endless("WRITE", local, remote)
    if writer == "suspended":
        initiator.suspend()
    reuse, marks = marking(remote)
    target.in_one_go(("deregister", remote.range), reuse)
    initiator.resume()

    # A writer that slept through its timeout may blame the peer.
    with pytest.raises(
        NixlError, match="Backend" if writer == "running" else "Backend|RemoteDisconnect"
    ):
        transfer.wait()
    check_one(*buffers(4096))
    remote.assert_holds(marks)


def test_a_deregistered_region_fails_that_transfer_and_not_the_next(start):
    initiator, _, buffers = start()
    (local, remote), others = buffers(), buffers()
    check_one(local, remote)
    remote.deregister()
    before = local.scramble().contents(), remote.contents()
    for operation in OPERATIONS:
        for pieces in (whole(SIZE), whole(1), scattered(SIZE, 1021)):
            with pytest.raises(NixlError, match="Backend"):
                Transfer(operation, local, remote, pieces).post(b"never").wait()
    assert initiator.log().count("refused the transfer") == 6
    check_one(*others)
    local.assert_holds(before[0])
    remote.assert_holds(before[1])
