"""Measures transfers of GPU memory between two processes. `scripts/test-gpu --bench` runs it."""

import statistics

from rig import memory, workloads
from rig.lab import Lab
from rig.memory import MIB
from rig.transfers import OPERATIONS, Transfer, scattered, whole

BULK, TINY_SPAN, TINY_PIECE = 256 * MIB, 32 * MIB, 256
SHM, TCP = {"provider": "shm"}, {"provider": "tcp", "nics": "lo"}
DIRECT, STAGED = ({**SHM, "gpu_path": path} for path in ("direct", "staged"))
TURNS, ROUNDS = 5, 3


def buffers(lab, settings, allocate, size):
    agents = [lab.agent(name, None, **settings) for name in ("initiator", "target")]
    made = [allocate(agent, size).register() for agent in agents]
    agents[0].meet(agents[1])
    return made


def compare(title, size, cases):
    """The cases take turns, so that drift in the machine affects them alike. The first is the base."""
    print(f"\n| {title} | READ, GB/s | WRITE, GB/s | Against the first row |\n|---|---|---|---|")
    with Lab() as lab:
        transfers = {}
        for name, (settings, allocate, pieces) in cases.items():
            sides = buffers(lab, settings | {"log": "error"}, allocate, size)
            for operation in OPERATIONS:
                transfers[name, operation] = Transfer(operation, *sides, pieces).check()
        rates = {key: [] for key in transfers}
        for _ in range(TURNS):
            for key, transfer in transfers.items():
                seconds = transfer.agent.run(workloads.time_transfer, transfer.number, ROUNDS)
                rates[key].append(transfer.size / seconds / 1e9)
    base = None
    for name in cases:
        read, write = (statistics.median(rates[name, operation]) for operation in OPERATIONS)
        base = base or (read, write)
        ratios = f"{read / base[0]:.2f}, {write / base[1]:.2f}"
        print(f"| {name} | {read:.3g} | {write:.3g} | {ratios} |", flush=True)


def plain_copies():
    print("| One copy call of 256 MiB | GB/s |\n|---|---|")
    with Lab() as lab:
        process = lab.spawn("copier", None)
        first, second = (process.gpu("allocate", BULK, 0) for _ in range(2))
        pinned = process.gpu("allocate_pinned", BULK)
        for name, to, source in [
            ("device to device", first, second),
            ("device to pinned host memory", pinned, first),
            ("pinned host memory to device", first, pinned),
        ]:
            seconds = process.run(workloads.time_gpu_copy, to, source, BULK, 15)
            print(f"| {name} | {BULK / seconds / 1e9:.4g} |", flush=True)


if __name__ == "__main__":
    plain_copies()
    one = whole(BULK)
    bulk = {
        "host memory, tcp": (TCP, memory.on_host, one),
        "GPU, staged, tcp": (TCP, memory.on_gpu, one),
        "GPU, staged, same host": (STAGED, memory.on_gpu, one),
        "GPU, direct, shm": (DIRECT, memory.on_gpu, one),
    }
    compare("256 MiB in one piece", BULK, bulk)
    many = scattered(TINY_SPAN, TINY_PIECE)
    tiny = {
        # Each piece costs it the same, and all of them would take minutes.
        "512, unpacked, shm": (DIRECT, memory.on_gpu, many[:512]),
        "65,536, packed, same host": (STAGED, memory.on_gpu, many),
        "65,536, packed, tcp": (TCP, memory.on_gpu, many),
    }
    compare("GPU pieces of 256 B", TINY_SPAN, tiny)
