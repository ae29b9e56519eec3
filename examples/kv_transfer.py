#!/usr/bin/env python3
"""Moves a KV cache between two processes through NIXL and slingrail, and checks every byte.

As in vLLM, the decode process pulls scattered blocks from the prefill process, which only waits
for a notification. The default shape is one rank's share of 8192 tokens of Llama-3-70B at TP8.
It needs numpy and NIXL 1.5 (or an older one and torch), and `slingrail install`.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")

import numpy as np
from numpy.typing import NDArray

try:
    from nixl import nixl_agent, nixl_agent_config
except ImportError:  # The wheel nixl-cu12 alone, without the package that picks one.
    from nixl_cu12 import nixl_agent, nixl_agent_config

BACKEND = "SLINGRAIL"
ROUNDS = 5
TIMEOUT_SECONDS = 60

# A cache has a row of words for each block.
Cache = NDArray[np.uint64]
Blocks = NDArray[np.intp]


def start_agent(name: str, cache: Cache, provider: str) -> Any:
    agent = nixl_agent(name, nixl_agent_config(backends=[]))
    if BACKEND not in agent.get_plugin_list():
        sys.exit(f"NIXL does not find the backend {BACKEND}; run `slingrail install`")
    agent.create_backend(BACKEND, {"provider": provider})
    agent.register_memory([(cache.ctypes.data, cache.nbytes, 0, "")], "DRAM")
    return agent


def new_cache(options: argparse.Namespace) -> Cache:
    """Has twice the blocks that a request needs, so that there are gaps between them."""
    return np.zeros((2 * options.blocks, options.block_kib * 1024 // 8), np.uint64)


def scatter(count: int) -> Blocks:
    return np.random.default_rng().permutation(2 * count)[:count]


def contents(position: int, words: int) -> Cache:
    """What a request's block at `position` holds. No two words of a request are equal."""
    first = position * words + 1
    return np.arange(first, first + words, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def descriptors(agent: Any, address: int, blocks: Blocks, size: int) -> Any:
    return agent.get_xfer_descs([(address + int(n) * size, size, 0) for n in blocks], "DRAM")


def prefill(options: argparse.Namespace, channel: Connection) -> None:
    cache, blocks = new_cache(options), scatter(options.blocks)
    for position, block in enumerate(blocks):
        cache[block] = contents(position, cache.shape[1])
    agent = start_agent("prefill", cache, options.provider)
    # Any channel will do for the metadata. vLLM uses ZeroMQ.
    channel.send((agent.get_agent_metadata(), cache.ctypes.data, blocks))

    notified, deadline = 0, time.monotonic() + TIMEOUT_SECONDS
    while notified < ROUNDS and time.monotonic() < deadline:
        notified += len(agent.get_new_notifs().get("decode", []))
        time.sleep(0.01)
    channel.send(notified)
    channel.recv()  # Stay until decode has seen its last transfer complete.


def pull(agent: Any, local: Any, remote: Any) -> float:
    """Reads the blocks, and returns the seconds that it took."""
    start = time.perf_counter()
    request = agent.initialize_xfer("READ", local, remote, "prefill", b"request 7")
    state = agent.transfer(request)
    while state == "PROC":  # slingrail's timeout bounds this.
        state = agent.check_xfer_state(request)
    if state != "DONE":
        sys.exit("the transfer failed")
    request.release()
    return time.perf_counter() - start


def verify(cache: Cache, blocks: Blocks) -> None:
    """Checks each block of the request, and that the others are untouched. Empties the cache."""
    for position, block in enumerate(blocks):
        if not np.array_equal(cache[block], contents(position, cache.shape[1])):
            sys.exit(f"block {position} of the request is wrong")
        cache[block] = 0
    if cache.any():
        sys.exit("a block outside the request was written")


def decode(options: argparse.Namespace, channel: Connection) -> None:
    cache, blocks = new_cache(options), scatter(options.blocks)
    metadata, remote_address, remote_blocks = channel.recv()
    agent = start_agent("decode", cache, options.provider)
    agent.add_remote_agent(metadata)
    size = cache[0].nbytes
    local = descriptors(agent, cache.ctypes.data, blocks, size)
    remote = descriptors(agent, remote_address, remote_blocks, size)

    times = []
    for _ in range(ROUNDS):
        times.append(pull(agent, local, remote))
        verify(cache, blocks)
    if (notified := channel.recv()) != ROUNDS:
        sys.exit(f"prefill got {notified} notifications for {ROUNDS} transfers")
    channel.send("done")

    seconds = statistics.median(times)
    rate = options.blocks * size / seconds
    provider = (os.environ.get("SLINGRAIL_PROVIDER") or options.provider).strip().lower()
    # Naming an RDMA network keeps the same-host path. SLINGRAIL_LOG=info lists each rail's bytes.
    is_local = provider in ("auto", "shm", "cxi", "efa", "verbs")
    wish = os.environ.get("SLINGRAIL_SAME_HOST", "auto").strip().lower()
    is_local = {"on": True, "off": False}.get(wish, is_local)
    route = "memory to memory on this host" if is_local else f"provider {provider}"
    print(f"Moved:    {options.blocks:,} scattered blocks of {options.block_kib} KiB")
    print(f"Path:     prefill -> decode, NIXL backend {BACKEND}, {route}")
    print(f"Rate:     {rate / 1e9:.2f} GB/s ({seconds * 1e3:.1f} ms, median of {ROUNDS})")
    print("Verified: every byte, the gaps between the blocks, and the notifications")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=positive, default=10240, help="default: %(default)s")
    parser.add_argument("--block-kib", type=positive, default=32, help="default: %(default)s")
    parser.add_argument(
        "--provider",
        default="shm",
        help="a libfabric provider, such as cxi or tcp; the default, shm, uses no network",
    )
    options = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    other = context.Process(target=prefill, args=(options, far), daemon=True)
    other.start()
    far.close()
    try:
        decode(options, near)
    except EOFError:
        sys.exit("the prefill process ended early")
    other.join()
    if other.exitcode:
        sys.exit(f"the prefill process ended with status {other.exitcode}")


if __name__ == "__main__":
    main()
