"""Fills the wheel: bin/slingrail, and lib/slingrail/ with the plugin and a private copy of hwloc.

libfabric and the GPU runtimes are loaded at run time, so they are always the site's own.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY_DIR = "lib/slingrail"
SYSTEM_DIR = re.compile(r"(/usr)?/lib(64|/\w+-linux-gnu)?")
NO_RUST = """building slingrail needs Rust 1.88 or later, and cargo is not on PATH.
Without root, install it from https://rustup.rs, or: conda install -c conda-forge rust"""


def output_of(*command: str | Path, **options: Any) -> str:
    """Runs a tool, whose own complaint is the best message if it fails."""
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False, **options)
    if result.returncode:
        sys.exit(f"error: {command[0]} failed; the cause is above")
    return str(result.stdout)


def compile_crates(root: str) -> list[dict[str, Any]]:
    """Returns cargo's messages about what it built."""
    if not shutil.which("cargo"):
        sys.exit(f"error: {NO_RUST}")
    profile = os.environ.get("SLINGRAIL_BUILD_PROFILE") or "release"
    command = ["cargo", "build", "--locked", "--package=slingrail", f"--profile={profile}"]
    lines = output_of(*command, "--message-format=json-render-diagnostics", cwd=root).splitlines()
    return [json.loads(line) for line in lines]


def built_file(messages: list[dict[str, Any]], name: str) -> Path:
    files = (Path(file) for message in messages for file in message.get("filenames", []))
    return next(file for file in files if file.name == name)


def libraries_of(binary: Path, search: list[str]) -> dict[str, Path]:
    """Where the loader finds each library, if it looks first where the linker did."""
    path = ":".join(filter(None, [*search, os.environ.get("LD_LIBRARY_PATH")]))
    listing = output_of("ldd", binary, env=os.environ | {"LD_LIBRARY_PATH": path})
    return {name: Path(file) for name, file in re.findall(r"(\S+) => (/.*) \(0x", listing)}


def patch(file: Path, *changes: list[str]) -> None:
    # One change a call: some releases of patchelf damage a file when given several.
    for change in changes:
        output_of("patchelf", *change, file)


def copy_hwloc(original: Path, directory: Path, search: list[str]) -> Path:
    """Gives the copy a name of its own, lest the site's libfabric or MPI take it for theirs."""
    digest = hashlib.sha256(original.read_bytes()).hexdigest()[:8]
    copy = directory / original.name.replace("libhwloc", f"libhwloc-{digest}")
    shutil.copyfile(original, copy)
    patch(copy, ["--set-soname", copy.name], ["--remove-rpath"])
    # A module's or conda's hwloc needs more libraries from there. They are not ours to ship.
    needed = {os.path.normpath(file.parent) for file in libraries_of(original, search).values()}
    if private := sorted(place for place in needed if not SYSTEM_DIR.fullmatch(place)):
        print(f"warning: this wheel's hwloc needs {', '.join(private)}", file=sys.stderr)
        patch(copy, ["--set-rpath", ":".join(private)])
    return copy


def crate_licences(messages: list[dict[str, Any]]) -> str:
    """The licence files of every crate that took part in the build."""
    crates = {Path(m["manifest_path"]).parent for m in messages if "manifest_path" in m}
    return "\n".join(
        f"==== {crate.name}: {file.name}\n\n{file.read_text('utf-8', 'replace')}"
        for crate in sorted(crates)
        if (crate / "Cargo.toml.orig").exists()  # Only a downloaded crate has one.
        for file in sorted(crate.iterdir())
        if file.is_file() and file.name.upper().startswith(("LICEN", "COPYING", "NOTICE"))
    )


class WheelHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        messages = compile_crates(self.root)
        self.staging = tempfile.TemporaryDirectory()
        staging = Path(self.staging.name)
        program, plugin = staging / "slingrail", staging / "libplugin_SLINGRAIL.so"
        shutil.copy(built_file(messages, "slingrail"), program)
        shutil.copy(built_file(messages, "libslingrail.so"), plugin)

        linked = (path for message in messages for path in message.get("linked_paths", []))
        search = [path.removeprefix("native=") for path in linked]
        found = libraries_of(program, search)
        soname = next((name for name in found if name.startswith("libhwloc.so")), None)
        if soname is None:
            sys.exit("error: the loader cannot find hwloc; add its directory to LD_LIBRARY_PATH")
        hwloc = copy_hwloc(found[soname], staging, search)
        for file, runpath in (program, f"$ORIGIN/../{LIBRARY_DIR}"), (plugin, "$ORIGIN"):
            patch(file, ["--replace-needed", soname, hwloc.name], ["--set-rpath", runpath])

        licences = staging / "LICENSE.crates"
        licences.write_text(crate_licences(messages), "utf-8")
        build_data["extra_metadata"][str(licences)] = licences.name
        build_data["shared_scripts"][str(program)] = program.name
        for library in plugin, hwloc:
            build_data["shared_data"][str(library)] = f"{LIBRARY_DIR}/{library.name}"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
