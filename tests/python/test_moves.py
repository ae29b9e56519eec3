"""Whatever a framework does to a registered tensor, no other memory is touched, and none is stale."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.distributed.fsdp
import torch.multiprocessing

import slingrail


def through_a_queue(model):
    queue = torch.multiprocessing.get_context("spawn").Queue()
    queue.put(model.weight)
    queue.get(timeout=60)


def offload_and_reload(model):
    storage = model.weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    assert storage.nbytes() == 0
    storage.resize_(size)


def replace(model):
    model.weight = torch.nn.Parameter(model.weight.detach().clone())


def delete_and_replace(model):
    del model.weight
    model.weight = torch.nn.Parameter(torch.ones(64, 64))


def clear_and_replace(model):
    model.weight = None
    model.weight = torch.nn.Parameter(torch.ones(64, 64))


MOVES = {
    "a deleted parameter": delete_and_replace,
    "a cleared parameter": clear_and_replace,
    "new data": lambda model: setattr(model.weight, "data", model.weight.data.clone()),
    "a cast": lambda model: model.double(),
    "set_": lambda model: model.weight.requires_grad_(False).set_(torch.ones(64, 64)),
    "offloading": offload_and_reload,
    "FSDP's own offloading": lambda model: torch.distributed.utils._free_storage(model.weight.data),
    "shared memory": lambda model: model.share_memory(),
    "a queue": through_a_queue,
    "a new parameter": replace,
    "an assigned state dict": lambda model: model.load_state_dict(
        torch.nn.Linear(64, 64, bias=False).state_dict(), assign=True
    ),
}
moves = pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
forms = pytest.mark.parametrize(
    "form",
    [lambda model: dict(model.named_parameters()), lambda model: model.state_dict()],
    ids=["parameters", "state dict"],
)


@pytest.fixture(scope="module")
def engines():
    with (
        slingrail.Engine("a", provider="shm", timeout="60s") as a,
        slingrail.Engine("b", provider="shm", timeout="60s") as b,
    ):
        yield a, b


@pytest.fixture
def model():
    return torch.nn.Linear(64, 64, bias=False)


@moves
@forms
def test_our_own_transfers_name_a_tensor_that_has_moved(join, model, form, move):
    local, remote = join(form(model), {"weight": torch.ones(64, 64)})
    prepared = local.read(remote, post=False)
    move(model)
    for start in prepared.post, lambda: local.write(remote), lambda: local[1:].read(remote[1:]):
        with pytest.raises(slingrail.MovedError, match="'weight' has left its registered memory"):
            start()


@moves
@forms
def test_a_peer_is_refused_although_the_owner_makes_no_call(join, model, form, move, caplog):
    local, remote = join({"weight": torch.full([64, 64], 7.0)}, form(model))
    local.read(remote, [0]).wait()
    move(model)
    later = [torch.zeros(64, 64) for _ in range(20)]
    for start in local.write, local.read:
        with pytest.raises(slingrail.RefusedError, match='"weight"'):
            start(remote).wait()
    assert not any(it.any() for it in later) and "'weight' has left" in caplog.text


@pytest.mark.parametrize("call", ["metadata", "notify", "wait"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_new_data_is_noticed_while_the_old_is_still_held(engines, model, call, is_transposed):
    (a, b), old = engines, model.weight.data
    ours, theirs = a.register({"weight": model.weight}), b.register(torch.ones(64, 64))
    remote, read = b.load(ours.metadata), ours.read(a.load(theirs.metadata))
    model.weight.data = old.T if is_transposed else old.clone()
    if call == "metadata":
        remote = b.load(ours.metadata)
    elif call == "notify":
        a.connect(b.metadata).notify(b"ready")
    else:
        with pytest.raises(slingrail.MovedError):
            read.wait()
    with pytest.raises(slingrail.RefusedError):
        theirs.read(remote).wait()


def test_a_write_that_has_begun_gets_its_bytes_out_before_an_offload(join):
    source, sink = torch.ones(32 << 20, dtype=torch.uint8), np.zeros(32 << 20, np.uint8)
    local, remote = join(source, sink)
    write = local.write(remote)
    source.untyped_storage().resize_(0)
    assert write.done() and sink.all()


def test_growth_is_refused_until_the_last_registration_has_closed(engines):
    tensor = torch.ones(100)
    first, second = engines[0].register(tensor[:10]), engines[1].register(tensor[10:])
    for registered in first, second:
        with pytest.raises(RuntimeError, match="not resizable"):
            torch.ones(1000, out=tensor[:0])
        registered.close()
    assert tensor.resize_(1000)[:100].all() and not vars(tensor.untyped_storage())


def test_closing_the_engine_gives_its_tensors_back():
    tensor = torch.ones(100)
    with slingrail.Engine("brief", provider="shm") as engine:
        registered = engine.register(tensor)
    tensor.resize_(1000)
    watch = weakref.ref(tensor)
    del tensor
    assert watch() is None and registered.info


def test_what_moves_no_memory_leaves_the_registration_open(join, model):
    model.share_memory()
    local, remote = join(model.state_dict(), {"weight": torch.ones(64, 64)})
    through_a_queue(model)
    model.float().cpu().load_state_dict({"weight": torch.zeros(64, 64)})
    model.weight = model.weight
    local.read(remote).wait()
    assert (model.weight == 1).all()


def test_a_state_dict_outlives_its_module(join):
    made = torch.nn.Linear(4, 4)
    wanted, sink = made.weight.tolist(), torch.nn.Linear(4, 4)
    local, remote = join(sink.state_dict(), made.state_dict())
    del made
    gc.collect()
    local.read(remote).wait()
    assert sink.weight.tolist() == wanted


def test_the_array_or_tensor_behind_a_view_is_guarded_too(join):
    array, tensor = np.ones(1000, "f4"), torch.ones(500)
    local, remote = join({"view": tensor.numpy()}, {"view": memoryview(array[::2])})
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(1 << 20, refcheck=False)
    tensor.share_memory_()
    with pytest.raises(slingrail.MovedError, match="'view' .* shared memory"):
        local.read(remote)


def test_a_compiled_module_may_assign_a_buffer_while_others_are_registered(engines):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1))

        def forward(self):
            self.count = self.count + 1
            return self.count

    with engines[0].register(torch.ones(1)):
        counter = torch.compile(Counter(), backend="eager", fullgraph=True)
        assert [counter().item() for _ in range(2)] == [1, 2]


@pytest.mark.parametrize(
    "leave",
    [
        lambda model: model.__setitem__(0, torch.nn.BatchNorm1d(4)),
        lambda model: model[0]._parameters.update(weight=torch.nn.Parameter(torch.ones(4))),
        lambda model: model.to("meta").to_empty(device="cpu"),
        lambda model: model[0]._buffers.update(running_mean=torch.ones(4)),
        lambda model: model.__delitem__(0),
    ],
)
def test_a_tensor_that_leaves_its_model_is_noticed_at_the_next_call(join, leave):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4))
    local, remote = join(model.state_dict(), copy.deepcopy(model).state_dict())
    local.write(remote).wait()
    leave(model)
    with pytest.raises(slingrail.MovedError, match="was given another"):
        local.write(remote)


def test_a_tensor_that_moves_within_its_model_or_outlives_it_stays_registered(join):
    model, theirs = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False)), torch.zeros(4, 4)
    local, remote = join(model.state_dict(), {"0.weight": theirs})
    model[0] = torch.nn.Sequential(torch.nn.ReLU(), model[0])
    torch.nn.init.ones_(model[0][1].weight)
    local.write(remote).wait()
    alive = weakref.ref(model)
    del model
    gc.collect()
    local.write(remote).wait()
    assert alive() is None and theirs.all()
