"""Imports NIXL as a client would, and prints a line of JSON about it."""

import importlib
import importlib.util
import json
import signal
import sys


def examine() -> dict[str, str | None]:
    present = [
        name
        for name in ("nixl", "nixl_cu13", "nixl_cu12", "nixl_rocm")
        if importlib.util.find_spec(name)
    ]
    found: dict[str, str | None] = {"package": present[0] if present else None}
    try:
        if present and importlib.util.find_spec("torch"):
            version = importlib.import_module("torch.version")
            if version.hip:
                found |= {"torch": f"ROCm {version.hip}", "wanted": "nixl_rocm"}
            elif version.cuda:
                major = version.cuda.split(".")[0]
                found |= {"torch": f"CUDA {version.cuda}", "wanted": f"nixl_cu{major}"}
        # vLLM imports nixl_rocm by name, and without the `nixl` package any client names its build.
        if found.get("wanted") in present and (
            found["wanted"] == "nixl_rocm" or "nixl" not in present
        ):
            found["package"] = found["wanted"]
        if present:
            api = importlib.import_module(f"{found['package']}._api")
            found["imported"] = api.__name__.split(".")[0]
    except Exception as error:  # noqa: BLE001 (whatever it is, a client would get it too)
        found["error"] = f"{type(error).__name__}: {error}"
    return found


signal.alarm(180)
# As for a client, the directory in which doctor runs does not count.
sys.path = [entry for entry in sys.path if entry]
print("\n" + json.dumps(examine()))
