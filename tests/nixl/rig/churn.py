"""Long mixes of work that `Agent.run` calls inside an agent's process.

`local` and `remote` are registered ranges of at least 1 MiB.
"""

import ctypes
import random
import resource
from concurrent.futures import ThreadPoolExecutor

from .waiting import wait_until

KIB = 1 << 10
# One that is posted by the caller, one that is packed, and one that is left to the thread.
SHAPES = [[(0, 4 * KIB)], [(512 * index, 200) for index in range(80)], [(7, 160 * KIB)]]


def _finish(agent, request):
    wait_until(lambda: agent.check_xfer_state(request) == "DONE", "a transfer")


def requests(worker, peer, local, remote, count):
    """Of ten requests, one is never posted and one released in flight. Gives the notifications sent."""
    agent, choose, sent = worker.agent, random.Random(count).choice, 0
    sides = [[worker.descriptors(side, spans) for side in (local, remote)] for spans in SHAPES]
    for first in range(0, count, 10):
        batch = [
            agent.initialize_xfer(choose(["READ", "WRITE"]), *choose(sides), peer)
            for _ in range(first, min(first + 10, count))
        ]
        for request in batch[2:]:
            notification = choose([b"", b"done"])
            agent.transfer(request, notification)
            sent += bool(notification)
        agent.transfer(batch[1])
        batch[1].release()
        for request in batch[2:]:
            _finish(agent, request)
        for request in batch:
            request.release()
    return sent


def peer_cycles(worker, metadata, local, remote, count):
    """Adds a peer, writes to it and removes it, every other time with a transfer in flight."""
    agent = worker.agent
    sides = [worker.descriptors(side, SHAPES[-1]) for side in (local, remote)]
    for cycle in range(count):
        peer = agent.add_remote_agent(metadata)
        request = agent.initialize_xfer("WRITE", *sides, peer)
        agent.transfer(request)
        _finish(agent, request)
        if cycle % 2:
            agent.transfer(request)
        agent.remove_remote_agent(peer)
        request.release()


def allow_many_files(_):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)


def return_free_memory(_):
    """glibc keeps what has been freed, by amounts that vary, and that would hide or mimic a leak."""
    ctypes.CDLL(None).malloc_trim(0)


def open_crowd(worker, parameters, ranges):
    """Starts one more agent in this process for each name and range. Gives their metadata."""
    worker.crowd = []
    for name, where in ranges.items():
        worker.start(name, "SLINGRAIL", parameters, True)
        worker.register(where)
        worker.crowd.append((worker.agent, where))
    return [agent.get_agent_metadata() for agent, _ in worker.crowd]


def close_crowd(worker):
    worker.crowd = worker.agent = None


def _write_all(worker, writes):
    """Each is an agent, a peer's metadata, and the two ranges. All are in flight at once."""
    running = []
    for agent, metadata, *ranges in writes:
        sides = [worker.descriptors(side, [(0, side[1])]) for side in ranges]
        running.append(
            (agent, agent.initialize_xfer("WRITE", *sides, agent.add_remote_agent(metadata)))
        )
    for agent, request in running:
        agent.transfer(request)
    for agent, request in running:
        _finish(agent, request)
        request.release()


def write_to_crowd(worker, members):
    """Each member is its metadata, our range and its own."""
    _write_all(worker, [(worker.agent, *member) for member in members])


def write_from_crowd(worker, metadata, ranges):
    pairs = zip(worker.crowd, ranges, strict=True)
    _write_all(worker, [(agent, metadata, ours, theirs) for (agent, ours), theirs in pairs])


def keep_crowd_writing(worker, metadata, remote):
    """Each member has packed pieces to send for a long time."""
    spans, worker.writes = [(at, 4 * KIB) for at in range(0, remote[1], 8 * KIB)], []
    for agent, ours in worker.crowd:
        peer = agent.add_remote_agent(metadata)
        sides = [worker.descriptors(side, spans * 16) for side in (ours, remote)]
        worker.writes.append((agent, agent.initialize_xfer("WRITE", *sides, peer)))
    for agent, request in worker.writes:
        agent.transfer(request)


def move_pages_with_crowd(worker, operation, metadata, remote):
    """Each member moves every other page of `remote`, all at once."""
    spans, running = [(at, 4 * KIB) for at in range(0, remote[1], 8 * KIB)], []
    for agent, ours in worker.crowd:
        sides = [worker.descriptors(side, spans) for side in (ours, remote)]
        peer = agent.add_remote_agent(metadata)
        running.append((agent, agent.initialize_xfer(operation, *sides, peer)))
    for agent, request in running:
        agent.transfer(request)
    for agent, request in running:
        _finish(agent, request)
        request.release()


def threads(worker, peer, remote, thread_count, rounds):
    """Each thread registers memory, sends noise to its own part of `remote` and reads it back."""
    agent, share = worker.agent, remote[1] // thread_count

    def work(thread):
        rng = random.Random(thread)
        theirs = (remote[0] + thread * share, share, *remote[2:])
        ours = (worker.allocate_host(share), share, 0, "DRAM")

        def start(operation, spans, notification=b""):
            sides = [worker.descriptors(side, spans) for side in (ours, theirs)]
            request = agent.initialize_xfer(operation, *sides, peer)
            agent.transfer(request, notification)
            return request

        for number in range(rounds):
            spans, noise = rng.choice(SHAPES), rng.randbytes(share)
            worker.register(ours)
            worker.store(ours, noise)
            _finish(agent, start("WRITE", spans, b"%d %d" % (thread, 2 * number)))
            agent.send_notif(peer, b"%d %d" % (thread, 2 * number + 1))
            start("READ", spans).release()
            worker.store(ours, bytes(share))
            _finish(agent, start("READ", spans))
            found = worker.load(ours)
            assert all(found[at : at + size] == noise[at : at + size] for at, size in spans)
            worker.deregister(ours)
            agent.get_new_notifs()

    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(work, range(thread_count)))
