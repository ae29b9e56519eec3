"""Many threads in one agent, the short soak, and the plugin under valgrind."""

from xml.etree import ElementTree

import chaos
import pytest
import soak
from rig import churn, memory
from rig.memory import MIB
from rig.transfers import check_all_shapes, check_one, host_buffers, start_endless


def test_the_plugin_is_clean_under_valgrind(lab, tmp_path):
    report = tmp_path / "report.xml"
    valgrind = ["valgrind", "--leak-check=full", "--show-leak-kinds=definite", "--num-callers=30"]
    valgrind += ["--fair-sched=yes", "--error-limit=no", "--xml=yes", f"--xml-file={report}"]
    here, there = lab.two_hosts()
    watched = lab.agent("watched", here, launcher=valgrind)
    for peer in (lab.agent("near", here), lab.agent("far", there)):
        local, remote = host_buffers(watched, peer, MIB)
        peer.meet(watched)
        for ours, theirs in ((local, remote), (remote, local)):
            check_all_shapes(ours, theirs)
            sent = ours.agent.run(churn.requests, theirs.agent.name, ours.range, theirs.range, 50)
            assert len(theirs.agent.notifications(sent)) == sent
        # The request outlives its region and its peer.
        transfer = start_endless("READ", local, remote)
        local.deregister()
        watched.forget(peer)
        transfer.release()
    watched.finish()

    # Python and the loader have errors of their own.
    output = ElementTree.parse(report).getroot()
    assert [state.text for state in output.iter("state")] == ["RUNNING", "FINISHED"]
    ours = [
        (error.findtext("kind"), [function.text for function in error.iter("fn")][:12])
        for error in output.iter("error")
        if any("libplugin_" in library.text for library in error.iter("obj"))
    ]
    # So has libfabric 2.1, which leaks a name when it cannot open shm for want of a GPU.
    assert [error for error in ours if "smr_domain_open" not in error[1]] == []


@pytest.mark.parametrize("progress_thread", [True, False])
def test_threads_share_an_agent(lab, path, progress_thread):
    threads, rounds = 6, 40
    hosts = lab.two_hosts() if path == "tcp" else (lab.host(),) * 2
    initiator, target = lab.spawn("initiator", hosts[0]), lab.agent("target", hosts[1])
    initiator.start("initiator", "SLINGRAIL", {"timeout": "60s"}, progress_thread, "RW")
    local, remote = host_buffers(initiator, target, threads * 256 * memory.KIB)
    initiator.run(churn.threads, "target", remote.range, threads, rounds)

    found = [
        tuple(map(int, message.split()))
        for _, message in target.notifications(2 * threads * rounds)
    ]
    for thread in range(threads):
        assert [number for sender, number in found if sender == thread] == list(range(2 * rounds))
    check_one(local, remote)


@pytest.mark.parametrize("path", ["tcp", "host", "shm"])
def test_a_short_soak_stays_flat(lab, path):
    assert soak.Soak(lab, path).run(soak.SHORT)


def test_a_short_chaos():
    tally = chaos.run(seed=1, seconds=10)
    assert tally["transfers that ended DONE"] > 100 and tally["rounds with cut off"] >= 2
