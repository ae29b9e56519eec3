"""The plugin inside NIXL and an application: settings, logs, signals and installation."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from rig import memory, software, workloads
from rig.agent import NixlError
from rig.lab import Lab
from rig.memory import KIB, MIB
from rig.transfers import OPERATIONS, Transfer, check_all_shapes, check_one, host_buffers, whole


def test_nixl_lists_the_settings_and_the_memory_types(lab):
    agent = lab.agent("alone", lab.host())
    defaults = agent.nixl("get_plugin_params", "SLINGRAIL")
    assert defaults.items() >= {"timeout": "10s", "gpu_path": "auto", "log": "warn"}.items()
    assert defaults.keys() >= {"provider", "nics", "vni", "topology"}
    assert agent.nixl("get_backend_mem_types", "SLINGRAIL") == ["DRAM_SEG", "VRAM_SEG"]
    agent.start("again", "SLINGRAIL", defaults, True)
    assert agent.log() == ""


def test_a_bad_setting_is_named_and_a_foreign_one_ignored(lab):
    process = lab.spawn("alone", lab.host())
    for parameters, reason in [
        ({"timeout": "soon"}, 'setting `timeout` cannot be "soon": it takes a duration'),
        ({"gpu_path": "fast"}, "it takes auto, direct or staged"),
        ({"provider": "efa"}, "efa offers no domain"),
        ({"nics": "eth7"}, "nics=eth7"),
        ({"topology": "/missing.xml"}, "/missing.xml"),
    ]:
        with pytest.raises(NixlError):
            process.start("alone", "SLINGRAIL", parameters, True)
        assert reason in process.log()
    process.start("alone", "SLINGRAIL", {"num_threads": "4", " Timeout ": " 2MIN "}, True)
    assert "ignoring a parameter: there is no setting `num_threads`" in process.log()


def test_a_variable_beats_a_parameter(lab):
    variables = {"SLINGRAIL_LOG": " Info ", "SLINGRAIL_PROVIDER": "TCP"}
    agent = lab.agent("alone", lab.host(), variables=variables, log="off", provider="shm")
    assert "the rails lo (tcp)\n" in agent.log()
    with pytest.raises(NixlError):
        lab.agent("bad", lab.host(), variables={"SLINGRAIL_VNI": "many"})
    assert "SLINGRAIL_VNI" in lab.agents[-1].log()


@pytest.mark.parametrize(
    ("options", "uses_network"),
    [({}, False), ({"provider": "tcp"}, True), ({"variables": {"FI_PROVIDER": "tcp"}}, True)],
)
def test_peers_on_one_host_use_the_network_only_if_it_is_named(lab, options, uses_network):
    moved = check_all_shapes(*host_buffers(*lab.pair("host", **options), MIB))
    carried = lab.hosts[0].carried("lo")
    assert carried > 2 * moved if uses_network else carried == 0


def test_log_off_hides_even_errors(lab):
    agent = lab.agent("alone", lab.host(), log="off")
    with pytest.raises(NixlError):
        agent.register((4096, 4096, 0, "DRAM"))
    assert "slingrail::" not in agent.log()


def test_a_request_can_be_posted_again_with_another_notification_or_none(lab, path):
    initiator, target = lab.pair(path)
    transfer = Transfer("WRITE", *host_buffers(initiator, target, MIB), whole(MIB))
    for notification in (b"first", b"second"):
        transfer.expect().post(notification).wait()
        transfer.verify()
    messages = [b"", bytes(range(256)) * (64 * KIB), *(b"%d" % number for number in range(200))]
    for message in messages:
        initiator.notify(target, message)
    found = [message for _, message in target.notifications(len(messages) + 2)]
    assert list(map(hash, found)) == list(map(hash, [b"first", b"second", *messages]))


def test_agents_without_progress_threads_move(lab, path):
    initiator, target = lab.pair(path, progress_thread=False)
    local, remote = host_buffers(initiator, target, 4 * MIB)
    for operation in OPERATIONS:
        transfer = Transfer(operation, local, remote, whole(local.size)).expect()
        target.begin("notifications", 1)
        transfer.post(b"done").wait()
        assert target.result() == [("initiator", b"done")]
        transfer.verify()


def test_an_agent_transfers_to_itself(lab):
    agent = lab.agent("alone", lab.host(), provider="tcp")
    check_all_shapes(*(memory.on_host(agent, MIB).register() for _ in range(2)))


def test_the_estimate_follows_the_measured_rate(lab):
    local, remote = host_buffers(*lab.pair("tcp"), 4 * MIB)
    lab.hosts[0].limit_rate("rail0", 20)
    large, small = (Transfer("WRITE", local, remote, whole(size)) for size in (4 * MIB, MIB))

    def estimate(transfer):
        return transfer.agent.on_request("estimate_xfer_cost", transfer.number)

    guess, margin, _ = estimate(large)
    assert guess == margin > 0
    large.check()
    # The link takes 200 ms; a busy machine can only add to that.
    duration, margin, _ = estimate(large)
    assert duration > max(150_000, guess, margin, 3 * estimate(small)[0])


# Debian's libfabric has providers that install handlers as they load, and shm has its own.
@pytest.mark.parametrize("libfabric", ["1.17", "2.1"])
def test_the_applications_signal_handlers_still_run(lab, libfabric):
    lab.simulate("rocm")
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT]
    host = lab.host()
    process = lab.spawn("guest", host, libfabric=libfabric)
    process.run(workloads.count_signals, numbers)
    process.start("guest", "SLINGRAIL", {"timeout": "60s"}, True)
    peer = lab.agent("peer", host, libfabric=libfabric)
    local, remote = (memory.on_gpu(agent, MIB).register() for agent in (process, peer))
    process.meet(peer)
    check_one(local, remote)
    files = host.shared_files()
    assert process.run(workloads.raise_signals, numbers) == numbers
    assert host.shared_files() == files
    check_one(local, remote)


@pytest.mark.parametrize("wheel", ["1.0.1", "1.5.2"])
def test_installed_as_ucx_it_answers_to_that_name(lab, tmp_path, wheel):
    nixl = software.python_with_nixl(wheel).parents[1]
    plugin = software.PLUGIN_DIR / "libplugin_SLINGRAIL.so"
    install = ["install", "--json", "--as", "UCX", "--nixl", nixl, "--dir", tmp_path]
    report = json.loads(subprocess.check_output([software.PROGRAM, *install, "--plugin", plugin]))
    variables = {"NIXL_PLUGIN_DIR": report["installed"][0]["plugin_dir"]}

    agents = lab.pair("tcp", backend="UCX", wheel=wheel, variables=variables, log="info")
    check_one(*host_buffers(*agents, MIB))
    assert agents[0].final_counters()["rail0"]["bytes"] == MIB
    agents[0].start("other", "POSIX", {}, True)


@pytest.mark.parametrize("wheel", ["1.0.1", "1.5.2"])
def test_a_real_ucx_agent_and_one_of_ours_refuse_each_other(
    lab: Lab, tmp_path: Path, wheel: str
) -> None:
    shutil.copy(software.PLUGIN_DIR / "libplugin_SLINGRAIL.so", tmp_path / "libplugin_UCX.so")
    shipped = next(software.python_with_nixl(wheel).parents[1].glob("lib/*/*/.nixl*/plugins"))
    host = lab.host()
    ours, real = (
        lab.agent(name, host, backend="UCX", wheel=wheel, variables={"NIXL_PLUGIN_DIR": str(found)})
        for name, found in (("ours", tmp_path), ("real", shipped))
    )
    for agent in (ours, real):
        memory.on_host(agent, MIB).register()
    with pytest.raises(NixlError, match="Backend"):
        real.meet(ours)
    with pytest.raises(NixlError, match="Mismatch"):
        ours.meet(real)
    assert real.metadata() and "has the real UCX backend" in ours.log()
    # With NIXL's own UCX backend this process crashes as it ends, whomever it has met.
    real.kill()
