"""Transfers between two processes on HIP or CUDA: simulated, or with --real-gpu the machine's own.

They use shared memory and loopback, so they need no namespaces.
"""

import pytest
from rig import memory, workloads
from rig.agent import NixlError
from rig.memory import CHUNK, MIB, Buffer, assert_same
from rig.transfers import OPERATIONS, Transfer, check_all_shapes, check_one, scattered, whole

SETTINGS = {
    "direct": {"provider": "shm", "gpu_path": "direct"},
    "staged-host": {"provider": "shm", "gpu_path": "staged"},
    "staged-tcp": {"provider": "tcp", "nics": "lo"},
}
each_route = pytest.mark.parametrize("route", ["direct", "staged-host", "staged-tcp"])


def pytest_generate_tests(metafunc):
    is_real = metafunc.config.getoption("--real-gpu")
    metafunc.parametrize("hardware", ["real"] if is_real else ["rocm6", "rocm7"])


@pytest.fixture
def start(lab, hardware):
    if hardware != "real":
        lab.simulate("rocm", hardware.removeprefix("rocm"))

    def start_pair(route, **options):
        names = ("initiator", "target")
        return [lab.agent(name, None, log="info", **SETTINGS[route], **options) for name in names]

    return start_pair


def assert_took(route, initiator, size):
    """At least `size` bytes have gone by that route."""
    rails = initiator.final_counters()
    staged = sum(rail["staged_bytes"] for rail in rails.values())
    if route == "direct":
        direct = rails["shm"]["bytes"] + rails["host"]["mapped_bytes"]
        assert (direct >= size, staged) == (True, 0)
    else:
        assert staged >= size
    # Staging that was not asked for is reported, once.
    assert initiator.log().count("is staged through host buffers") == (route == "staged-tcp")


@each_route
def test_device_and_host_memory_in_every_pairing(start, route):
    agents = start(route)
    local_gpu, remote_gpu = (memory.on_gpu(agent, 3 * MIB).register() for agent in agents)
    local_host, remote_host = (memory.on_host(agent, 3 * MIB).register() for agent in agents)
    agents[0].meet(agents[1])
    pairings = [(local_gpu, remote_gpu), (local_gpu, remote_host), (local_host, remote_gpu)]
    moved = sum(check_all_shapes(*pairing) for pairing in pairings)
    assert_took(route, agents[0], 2 * moved)


@each_route
def test_five_vmm_chunks_entered_mid_chunk(start, route):
    initiator, target = start(route)
    local, remote = (memory.in_five_chunks(agent).register() for agent in (initiator, target))
    initiator.meet(target)
    moved = check_all_shapes(local, remote)
    # Shifted, so that the two sides' seams fall in different places.
    Transfer("READ", local, remote, [(0, CHUNK // 3, 3 * CHUNK)]).check()
    assert_took(route, initiator, 2 * moved)


@each_route
def test_new_pages_at_an_old_address_need_new_metadata(start, route):
    initiator, target = start(route)
    local, remote = (memory.in_five_chunks(agent).register() for agent in (initiator, target))
    initiator.meet(target)
    check_one(local, remote)

    remote.deregister()
    memory.unmap_chunks(remote)
    memory.map_chunks(remote)
    before = remote.scramble().register().contents()
    for pieces in (whole(local.size), scattered(local.size, 1021)):
        with pytest.raises(NixlError, match="Backend"):
            Transfer("WRITE", local, remote, pieces).post().wait()
    remote.assert_holds(before)

    initiator.forget(target)
    initiator.meet(target)
    for operation in OPERATIONS:
        Transfer(operation, local, remote, whole(local.size)).check()


def test_a_hole_or_a_missing_grant_is_explained(lab, start):
    agent = lab.agent("alone", None, **SETTINGS["staged-tcp"])
    base = agent.gpu("reserve", 3 * CHUNK)
    buffer = Buffer(agent, base, 3 * CHUNK, 0, "VRAM")
    agent.gpu("map", base, CHUNK, 0)
    agent.gpu("grant", base, CHUNK, 0)
    with pytest.raises(NixlError):
        buffer.register()
    assert f"is mapped at {base + CHUNK:#x}" in agent.log()

    agent.gpu("map", base + CHUNK, 2 * CHUNK, 0)
    with pytest.raises(NixlError):
        buffer.register()
    assert f"may not read and write the memory at {base + CHUNK:#x}" in agent.log()

    agent.gpu("grant", base, 3 * CHUNK, 0)
    buffer.register()


@pytest.mark.parametrize("route", ["direct", "staged-tcp"])
def test_a_torch_tensor_in_an_expandable_segment(start, hardware, route):
    if hardware != "real":
        pytest.skip("PyTorch needs a real GPU: run scripts/test-gpu")
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
    agents = start(route, variables=dict.fromkeys(names, "expandable_segments:True"))
    if not agents[0].run(workloads.has_torch):
        pytest.skip("set NIXL_TEST_PYTHON to a Python that has NIXL and PyTorch")

    # PyTorch maps 20 MiB at a time.
    size, buffers = 50 * MIB, []
    for agent in agents:
        address, is_expandable = agent.run(workloads.make_tensor, size)
        assert is_expandable
        buffers.append(Buffer(agent, address, size, memory.GUARD, "VRAM").scramble().register())
    agents[0].meet(agents[1])
    for operation in OPERATIONS:
        for pieces in (whole(buffers[0].size), scattered(buffers[0].size, 32 << 10)):
            sink = Transfer(operation, *buffers, pieces).check().sink
            assert_same(sink.agent.run(workloads.tensor_bytes), sink.contents(), "the tensor")
    assert_took(route, agents[0], 2 * buffers[0].size)
