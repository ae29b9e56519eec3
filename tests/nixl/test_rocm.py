"""AMD GPU memory on the simulated ROCm, under libfabric's shm provider and the cxi test provider."""

import pytest
from rig import memory, workloads
from rig.agent import NixlError
from rig.memory import MIB
from rig.transfers import OPERATIONS, Transfer, check_all_shapes, check_one, whole

each_release = pytest.mark.parametrize("rocm", [6, 7])


def counter(agents, name):
    return sum(agent.gpu("simulator_counter", name) for agent in agents)


@each_release
def test_libfabric_copies_between_several_gpus_and_the_host_at_once(lab, rocm):
    lab.simulate("rocm", rocm)
    agents = initiator, target = lab.pair("host", provider="shm", gpu_path="direct")

    def buffer(agent, device):
        made = memory.on_host(agent, MIB) if device is None else memory.on_gpu(agent, MIB, device)
        return made.register()

    places = [(0, 7), (3, 3), (5, 1), (None, 2), (6, None)]
    pairs = [(buffer(initiator, ours), buffer(target, theirs)) for ours, theirs in places]
    initiator.meet(target)
    for operation in OPERATIONS:
        transfers = [Transfer(operation, *pair, whole(MIB)).expect() for pair in pairs]
        by_rocr = counter(agents, "hsa_bytes")
        for transfer in transfers:
            transfer.post()
        for transfer in transfers:
            transfer.wait()
        # Only libfabric copies with ROCr. Between two GPUs it is not needed.
        with_host = sum(None in place for place in places)
        assert counter(agents, "hsa_bytes") - by_rocr == with_host * MIB
        for transfer in transfers:
            transfer.verify()
    assert (initiator.log(), target.log()) == ("", "")


@each_release
@pytest.mark.parametrize("pending_error", [False, True])
def test_the_current_device_and_the_last_error_are_left_as_found(lab, rocm, pending_error):
    lab.simulate("rocm", rocm)
    # The application's thread borrows the one worker, and so makes calls into HIP itself.
    agent = lab.agent("alone", lab.host(), progress_thread=False, gpu_path="staged")
    first, second = memory.on_gpu(agent, MIB, 2), memory.in_five_chunks(agent, 3)
    host = memory.on_host(agent, MIB)

    def check(*call):
        before = [("gpu", "use", 5), *[("run", workloads.cause_hip_error)] * pending_error]
        results = agent.in_one_go(*before, call, ("gpu", "thread_state"))
        error, device = results[-1]
        # ROCm 6 forgets an error at the next call of any kind, so nobody can count on it there.
        assert device == 5
        assert error == (results[1] if pending_error else 0) or (rocm == 6 and error == 0)

    for buffer in (first, second, host):
        check("register", buffer.range)
    past_its_end = (first.base, 64 * MIB, 2, "VRAM")
    check("run", workloads.expect_refusal, "register", past_its_end)
    transfer = Transfer("WRITE", first, second, whole(MIB)).expect()
    check("on_request", "transfer", transfer.number)
    check("wait", transfer.number)
    transfer.verify()
    check("deregister", second.range)
    check("destroy")


def test_the_pointer_decides_what_memory_is(lab):
    lab.simulate("rocm")
    initiator, target = lab.pair("host", gpu_path="direct", log="info")
    local, remote = memory.on_gpu(initiator, MIB, 3), memory.on_gpu(target, MIB, 1)

    def register_as(buffer, device, kind):
        buffer.stated = (device, kind)
        buffer.register()

    register_as(local, 21, "VRAM")
    register_as(remote, 0, "DRAM")
    assert "was offered as VRAM of device 21, but is on HIP device 3" in initiator.log()
    assert "was offered as DRAM, but is on HIP device 1" in target.log()
    initiator.meet(target)
    check_one(local, remote)

    with pytest.raises(NixlError):
        register_as(memory.on_host(initiator, MIB), 0, "VRAM")
    assert "is host memory; register it as DRAM" in initiator.log()


def test_without_rocm_host_memory_works_and_vram_is_explained(lab):
    agent = lab.agent("alone", lab.host())
    first, second = memory.on_host(agent, MIB), memory.on_host(agent, MIB)
    with pytest.raises(NixlError):
        agent.register((*first.range[:3], "VRAM"))
    assert "no GPU runtime is loaded in this process" in agent.log()
    check_one(first.register(), second.register())


def test_rocm_5_is_refused_by_name(lab):
    lab.simulate("rocm", 5)
    agent = lab.agent("alone", lab.host())
    with pytest.raises(NixlError):
        agent.register((agent.gpu("allocate", MIB, 0), MIB, 0, "VRAM"))
    assert "is ROCm 5, which is not supported" in agent.log()


def test_gpu_path_direct_refuses_what_would_be_staged(lab):
    lab.simulate("rocm")
    agent = lab.agent("alone", lab.host(), provider="tcp", gpu_path="direct")
    with pytest.raises(NixlError):
        memory.on_gpu(agent, MIB).register()
    assert "tcp takes no GPU memory" in agent.log()
    assert "set gpu_path=auto" in agent.log()


def test_libfabric_is_not_given_vmm_memory_that_rocm_6_would_crash_on(lab):
    lab.simulate("rocm", 6)
    agent = lab.agent("alone", lab.host(), provider="shm", gpu_path="direct")
    vmm = memory.in_five_chunks(agent).register()
    assert "ROCr takes VMM memory for the host's" in agent.log()
    Transfer("READ", memory.on_gpu(agent, MIB).register(), vmm, whole(MIB)).check()
    with pytest.raises(NixlError):
        Transfer("READ", memory.on_host(agent, MIB).register(), vmm, whole(MIB))
    assert "set gpu_path=auto" in agent.log()


@pytest.mark.parametrize(
    ("rocm", "refuses", "is_staged"), [(7, 0, False), (7, 1, True), (6, 0, False), (6, 1, True)]
)
def test_five_vmm_chunks_on_cxi(lab, rocm, refuses, is_staged):
    lab.simulate("cxi", rocm)
    options = {"log": "info", "gpu_path": "auto" if is_staged else "direct"}
    initiator, target = lab.pair("host", variables={"SIM_CXI_REFUSE_VMM": str(refuses)}, **options)
    local = memory.in_five_chunks(initiator, 1).register()
    remote = memory.in_five_chunks(target, 6).register()
    initiator.meet(target)
    moved = 2 * check_all_shapes(local, remote)

    remote.deregister()
    memory.unmap_chunks(remote)
    memory.map_chunks(remote)
    before = remote.scramble().register().contents()
    with pytest.raises(NixlError, match="Backend"):
        Transfer("WRITE", local, remote, whole(local.size)).post().wait()
    remote.assert_holds(before)
    initiator.forget(target)
    initiator.meet(target)
    check_one(local, remote)

    # Staged bytes go from depot to depot, and whoever receives them reads them.
    ours, theirs = (agent.run(workloads.cxi_counters) for agent in (initiator, target))
    assert ours["rules_broken"] == theirs["rules_broken"] == 0
    assert ours["rma_bytes_out"] + is_staged * theirs["rma_bytes_out"] >= moved
    staged = sum(rail["staged_bytes"] for rail in initiator.final_counters().values())
    assert staged >= moved if is_staged else staged == 0
    assert initiator.log().count("is staged through host buffers, since") == is_staged
