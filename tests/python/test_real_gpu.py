"""Stream order and the memory pool, with PyTorch on a real GPU. `scripts/test-gpu` runs it."""

import multiprocessing

import pytest
import torch

import slingrail
import slingrail.torch
from slingrail.weights import Publisher, Subscriber

SHAPE = (4096, 1024)
# About a third of a second.
LONG = 600_000_000


@pytest.fixture(autouse=True)
def real_gpu(request):
    if not request.config.getoption("--real-gpu"):
        pytest.skip("PyTorch needs a real GPU: run scripts/test-gpu")


def serve(pipe):
    engine, tensor = slingrail.Engine("target", nics="lo"), torch.full(SHAPE, 7.0, device="cuda")
    registered = engine.register(tensor)
    torch.cuda.synchronize()
    pipe.send(registered.metadata)
    while pipe.recv():
        pipe.send(tensor.unique().tolist())
        tensor.fill_(7.0)
        torch.cuda.synchronize()
        pipe.send(None)


@pytest.fixture(scope="module")
def target(request):
    """Its metadata, and a function that gives the values in its tensor and makes them all 7."""
    if not request.config.getoption("--real-gpu"):
        pytest.skip("PyTorch needs a real GPU: run scripts/test-gpu")
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=[theirs], daemon=True)
    process.start()
    theirs.close()
    yield ours.recv(), lambda: (ours.send(True), ours.recv(), ours.recv())[1]
    ours.send(False)
    process.join()


@pytest.fixture(params=["auto", "tcp"])
def engine(request):
    with slingrail.Engine("ours", provider=request.param, nics="lo") as opened:
        yield opened


@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize("pages", [None, range(SHAPE[0] - 1, -1, -1)])
def test_a_chain_of_kernels_and_transfers_is_queued_without_a_wait(
    engine, target, is_default, pages
):
    metadata, values = target
    out, back = (torch.zeros(SHAPE, device="cuda") for _ in range(2))
    source, sink, remote = engine.register(out), engine.register(back), engine.load(metadata)
    stream = torch.cuda.current_stream() if is_default else torch.cuda.Stream()
    back.mul_(2).fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG)
        out.fill_(3)
        write = source.write(remote, pages, after=stream).hold(stream)
        read = sink.read(remote, pages, after=stream).hold(stream)
        back.mul_(2)
    assert not write.done() and not read.done() and not stream.query()
    stream.synchronize()
    assert write.done() and read.done()
    assert back.unique().tolist() == [6] and values() == [3]


def test_a_kernel_that_is_loaded_behind_a_held_stream_ends_in_the_bytes_or_in_an_error(target):
    back, stream = torch.zeros(SHAPE, device="cuda"), torch.cuda.Stream()
    with slingrail.Engine("ours", nics="lo", timeout="2s") as engine:
        read = engine.register(back).read(
            engine.load(target[0]), range(SHAPE[0] - 1, -1, -1), post=False
        )
        for is_first in True, False:
            back.zero_()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(LONG)
                read.post(after=stream).hold(stream)
                # No other test launches these.
                result = back.cumsum(0).lgamma()
            stream.synchronize()
            try:
                read.wait()
                assert torch.equal(result, torch.full_like(back, 7).cumsum(0).lgamma())
            except slingrail.DeviceError as error:
                assert is_first and "warm the model up" in str(error)


@pytest.mark.parametrize("priority", [0, -5])
def test_no_held_stream_shares_a_hardware_queue_with_the_transfer(engine, target, priority):
    back = torch.zeros(SHAPE, device="cuda")
    read = engine.register(back).read(engine.load(target[0]), range(SHAPE[0] - 1, -1, -1))
    read.wait()
    assert back.min() == 7
    # These are all the streams of PyTorch's pool.
    for stream in [torch.cuda.Stream(priority=priority) for _ in range(32)]:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(LONG // 300)
            back.zero_()
            read.post(after=stream).hold(stream)
            assert back.min() == 7
        assert read.done()


def test_a_cancelled_transfer_frees_its_stream_and_moves_nothing(engine, target):
    source, stream = engine.register(torch.zeros(SHAPE, device="cuda")), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG)
    write = source.write(engine.load(target[0]), after=stream).hold(stream)
    write.cancel()
    stream.synchronize()
    with pytest.raises(slingrail.CancelledError):
        write.wait()
    assert target[1]() == [7]


def test_the_pool_backs_tensors_and_gives_its_memory_back(engine, target):
    remote, pool = engine.load(target[0]), slingrail.torch.MemoryPool()
    with pool.use():
        tensor, large = (
            torch.zeros(SHAPE, device="cuda"),
            torch.empty(2 << 30, dtype=torch.uint8, device="cuda"),
        )
    torch.cuda.synchronize()
    with engine.register(tensor) as registered:
        registered.read(remote).wait()
    assert tensor.unique().tolist() == [7] and len(pool.pool.snapshot()) == 2
    held = torch.cuda.mem_get_info()[0]
    del tensor, large, pool
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] > held + (1 << 30)


def test_a_cache_grows_in_place_under_a_peers_transfer(engine):
    pool, source = slingrail.torch.MemoryPool(), torch.rand(2, *SHAPE, device="cuda").bfloat16()
    with (
        slingrail.Engine("peer", nics="lo") as peer,
        pool.cache(engine, (1000, 1024), torch.bfloat16, limit=1 << 28, layers=2) as cache,
    ):
        torch.cuda.synchronize()
        theirs, before = peer.register(source.unbind()), cache.tensors
        early = theirs.write(peer.load(cache.registered.metadata), range(1000))
        cache.grow(SHAPE[0])
        early.wait()
        early.post().wait()
        theirs.write(peer.load(cache.registered.metadata), range(1000, SHAPE[0])).wait()
        with pytest.raises(slingrail.DeviceError):
            cache.grow(1 << 28)
        assert [it.data_ptr() for it in cache.tensors] == [it.data_ptr() for it in before]
        assert torch.equal(torch.stack(cache.tensors), source) and cache.pages == SHAPE[0]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("shape", [(4096, 14336), (1001, 333), (6, 96, 40)])
def test_a_weight_is_transposed_both_ways(engine, dtype, shape):
    theirs = torch.randint(-100, 100, shape, dtype=dtype, device="cuda")
    ours, wanted = torch.zeros_like(theirs.mT.contiguous()).mT, theirs.clone()
    with engine.register(ours) as local, engine.register(theirs) as offered:
        local.read(remote := engine.load(offered.metadata)).wait()
        assert torch.equal(ours, wanted)
        theirs.zero_()
        local.write(remote).wait()
        assert torch.equal(theirs, wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_are_cast_as_pytorch_does_and_a_cpu_confirms_their_checksums(
    engine, tmp_path, dtype
):
    values = torch.arange(-(1 << 31), 1 << 31, 1 << 11, device="cuda").int().view(torch.float32)
    model = {"all": values, "odd": values[1:], "transposed": values.view(2048, -1).T}
    model |= {"double": values.double(), "half": values.half(), "bfloat": values.bfloat16()}
    with Publisher(engine, model, tmp_path, dtype=dtype) as publisher:
        publisher.publish(1)
        for device in "cuda", "cpu":
            found = {
                key: torch.zeros(it.shape, dtype=dtype, device=device) for key, it in model.items()
            }
            Subscriber(engine, found, tmp_path).pull(timeout=120)
            for name, it in found.items():
                torch.testing.assert_close(
                    it.cuda(), model[name].to(dtype), rtol=0, atol=0, equal_nan=True
                )
