"""One plugin binary in every NIXL and libfabric release, and what it does in a NIXL that it does not know."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from rig import software, workloads
from rig.agent import NixlError
from rig.lab import Lab
from rig.memory import MIB, on_host
from rig.transfers import check_all_shapes, check_one, host_buffers


def need_micromamba():
    if not shutil.which("micromamba") and "CI" not in os.environ:
        pytest.skip("libfabric 2.6 comes from conda-forge, and needs micromamba on PATH")


@pytest.mark.parametrize("libfabric", ["1.17", "2.1", "2.6"])
@pytest.mark.parametrize("wheel", ["1.0.1", "1.3.2", "1.5.2"])
def test_bytes_and_notifications_cross_a_link(lab, wheel, libfabric):
    if libfabric == "2.6":
        need_micromamba()
    initiator, target = lab.pair("tcp", wheel=wheel, libfabric=libfabric)
    assert initiator.run(workloads.libfabric_version) == libfabric
    assert f"nixl-{wheel}/" in initiator.run(workloads.loaded_file, "libnixl.so")

    moved = check_all_shapes(*host_buffers(initiator, target, 2 * MIB))
    assert min(lab.hosts[0].traffic()["rail0"]) >= moved
    initiator.notify(target, b"on its own\0")
    assert target.notifications(1) == [("initiator", b"on its own\0")]
    assert (initiator.log(), target.log()) == ("", "")


def test_the_oldest_releases_talk_to_the_newest(lab, path):
    need_micromamba()
    first, second = lab.two_hosts() if path == "tcp" else (lab.host(),) * 2
    old = lab.agent("old", first, wheel="1.0.1", libfabric="1.17")
    new = lab.agent("new", second, wheel="1.5.2", libfabric="2.6")
    check_all_shapes(*host_buffers(old, new, MIB))
    check_all_shapes(*host_buffers(new, old, MIB))


def relabelled_wheel(directory, release):
    """The variables for a copy of NIXL 1.5.2 that states another release."""
    installed = next(software.python_with_nixl("1.5.2").parents[1].glob("lib/*/site-packages"))
    for part in ("nixl_cu12", ".nixl_cu12.mesonpy.libs"):
        shutil.copytree(
            installed / part, directory / part, ignore=shutil.ignore_patterns("plugins")
        )
    (directory / "nixl_cu12.libs").symlink_to(installed / "nixl_cu12.libs")
    common = directory / ".nixl_cu12.mesonpy.libs/libnixl_common.so"
    common.write_bytes(common.read_bytes().replace(b"1.5.2\0", release.encode() + b"\0"))
    return {"PYTHONPATH": str(directory)}


def add_own_plugin(directory, table_bytes):
    """Stands for one that was built with NIXL's own headers."""
    plugins = directory / ".nixl_cu12.mesonpy.libs/plugins"
    plugins.mkdir()
    build_with_table(plugins / "libplugin_OWN.so", table_bytes)


def build_with_table(library: Path, table_bytes: int) -> None:
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", library],
        input=f"char _ZTV17nixlBackendEngine[{table_bytes}] = {{1}};",
        text=True,
        check=True,
    )


@pytest.mark.parametrize(
    ("release", "table_bytes", "words"),
    [
        ("1.5.2", 0xF0, "table has 240 bytes"),
        ("1.5.2", 0xF8, "table has 248 bytes"),
        ("1.9.0", None, "no plugin of its own"),
    ],
)
def test_a_nixl_whose_layout_is_unknown_is_refused_by_name(
    lab, tmp_path, release, table_bytes, words
):
    variables = relabelled_wheel(tmp_path, release)
    if table_bytes:
        add_own_plugin(tmp_path, table_bytes)
    with pytest.raises(NixlError):
        lab.agent("unknown", lab.host(), variables=variables)
    assert f"this is NIXL {release[:3]}" in lab.agents[0].log()
    assert words in lab.agents[0].log()


def test_an_unknown_layout_is_refused_where_nixl_has_its_plugins_linked_in(
    lab: Lab, tmp_path: Path
) -> None:
    library = tmp_path / "libnixl_with_plugins.so"
    build_with_table(library, 0xF0)
    variables = relabelled_wheel(tmp_path, "1.5.2") | {"LD_PRELOAD": str(library)}
    with pytest.raises(NixlError):
        lab.agent("static", lab.host(), variables=variables)
    assert "table has 240 bytes" in lab.agents[0].log()


def test_a_newer_nixl_with_the_same_layout_works_with_a_warning(lab, tmp_path):
    variables = relabelled_wheel(tmp_path, "1.9.0")
    add_own_plugin(tmp_path, 0xE8)
    agent = lab.agent("new", lab.host(), variables=variables)
    assert "this is NIXL 1.9, and slingrail was tested up to" in agent.log()
    check_one(*(on_host(agent, MIB).register() for _ in range(2)))


def test_an_older_nixl_is_refused(lab, tmp_path):
    with pytest.raises(NixlError):
        lab.agent("old", lab.host(), variables=relabelled_wheel(tmp_path, "0.9.0"))
    assert "this is NIXL 0.9" in lab.agents[0].log()


def test_a_record_with_another_layout_is_refused(lab):
    process = lab.spawn("future", lab.host())
    plugin = str(software.PLUGIN_DIR / "libplugin_SLINGRAIL.so")
    assert process.run(workloads.create_engine_directly, plugin, 0)
    for inserted_words in (1, 2, 3):
        assert not process.run(workloads.create_engine_directly, plugin, inserted_words)
    assert process.log().count("in a way that slingrail does not know") == 3
