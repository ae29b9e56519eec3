"""A peer that deregisters its memory and then ends, as in NIXL's own tests of error handling."""

import pytest
from rig.agent import Agent, NixlError
from rig.lab import Lab
from rig.memory import Buffer
from rig.transfers import OPERATIONS, Transfer, endless, host_buffers, whole

SIZE = 256
LARGE = 1 << 20


@pytest.fixture(params=[True, False], ids=["threads", "polled"])
def agents(request: pytest.FixtureRequest, lab: Lab, path: str) -> list[Agent]:
    return lab.pair(path, progress_thread=request.param)


def meet(initiator: Agent, target: Agent, size: int = SIZE) -> tuple[Buffer, Buffer]:
    buffers = host_buffers(initiator, target, size)
    target.meet(initiator)
    return buffers


def leave(remote: Buffer, initiator: Agent) -> None:
    remote.agent.in_one_go(
        ("deregister", remote.range), ("nixl", "remove_remote_agent", initiator.name), ("destroy",)
    )


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("earlier", [0, 1])
def test_posting_afterwards_is_a_disconnect(
    agents: list[Agent], operation: str, earlier: int
) -> None:
    local, remote = meet(*agents)
    for _ in range(earlier):
        Transfer(operation, local, remote, whole(SIZE)).check().release()
    transfer = Transfer(operation, local, remote, whole(SIZE))
    leave(remote, local.agent)
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        transfer.post(b"never").wait()

    transfer.release()
    local.agent.forget(remote.agent)
    remote.agent.start(remote.agent.name, "SLINGRAIL", {}, True)
    Transfer(operation, *host_buffers(*agents, SIZE), whole(SIZE)).check()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_transfer_that_is_running_ends_in_a_disconnect(
    agents: list[Agent], operation: str
) -> None:
    local, remote = meet(*agents, LARGE)
    Transfer(operation, local, remote, whole(SIZE)).check().release()
    transfer = Transfer(operation, local, remote, endless(LARGE)).post(b"never")
    leave(remote, local.agent)
    with pytest.raises(NixlError, match="RemoteDisconnect"):
        transfer.wait()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_peer_that_stays_is_no_disconnect(agents: list[Agent], operation: str) -> None:
    local, remote = meet(*agents, LARGE)
    transfer = Transfer(operation, local, remote, endless(LARGE)).post(b"never")
    remote.deregister()
    with pytest.raises(NixlError, match="Backend"):
        transfer.wait()
    assert "refused the transfer" in local.agent.log()
