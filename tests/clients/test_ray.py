"""Ray's actors pass a state dict, by slingrail's own transport and by NIXL under the name UCX."""

import json
import os
import subprocess
import time

import pytest
import ray
import torch

import slingrail.ray


def state_dict(is_plain=False):
    torch.manual_seed(1)
    embedding = torch.randn(3000, 256).bfloat16()
    plain = {"embedding": embedding, "steps": torch.tensor(7), "mask": torch.rand(9) > 0.5}
    odd = {"head": embedding, "empty": torch.empty(0, 4), "transposed": torch.randn(30, 20).T}
    return plain if is_plain else plain | odd


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Sampler:
    def differences(self, weights, is_plain=False):
        wanted = state_dict(is_plain)
        assert weights.keys() == wanted.keys()
        return [name for name in wanted if not torch.equal(weights[name], wanted[name])]

    def pid(self):
        return os.getpid()


def trainer(transport):
    @ray.remote(num_cpus=0)
    class Trainer:
        @ray.method(tensor_transport=transport)
        def weights(self, is_plain=False):
            return state_dict(is_plain)

        def pid(self):
            return os.getpid()

    return Trainer.remote()


def status_of(actor):
    engines = json.loads(subprocess.check_output(["slingrail", "metrics", "--json"]))["engines"]
    (engine,) = [it for it in engines if it["pid"] == ray.get(actor.pid.remote())]
    return engine


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    plugins = tmp_path_factory.mktemp("nixl") / "plugins"
    subprocess.run(["slingrail", "install", "--as", "UCX", "--dir", plugins, "--json"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        (found,) = plugins.glob(
            f"nixl_cu{torch.version.cuda.split('.')[0]}-*/plugins/libplugin_UCX.so"
        )
        patch.setenv("NIXL_PLUGIN_DIR", str(found.parent))
        patch.setenv("SLINGRAIL_NOTIFICATION_OVERFLOW", "drop_oldest")
        patch.setenv("SLINGRAIL_NOTIFICATION_LIMIT", "4KiB")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("PYTHONPATH", os.path.dirname(__file__))
        slingrail.ray.register()
        ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
        yield
        ray.shutdown()


def test_two_samplers_read_a_state_dict_by_the_native_transport():
    source, samplers = trainer("slingrail"), [Sampler.remote() for _ in range(2)]
    for _ in range(3):
        weights = source.weights.remote()
        assert ray.get([it.differences.remote(weights) for it in samplers], timeout=300) == [[], []]
    for sampler in samplers:
        status = status_of(sampler)
        assert status["transfers"]["done"] == 3
        assert status["peers"][0]["counters"]["bytes"] >= 3 * state_dict()["embedding"].nbytes
    assert status_of(source)["notifications"]["received"] == 0

    fetched = ray.get(weights, timeout=300)
    assert all(torch.equal(fetched[name], tensor) for name, tensor in state_dict().items())


def test_a_source_that_has_died_is_an_error_and_the_sampler_goes_on():
    source, sampler = trainer("slingrail"), Sampler.remote()
    weights = source.weights.remote()
    assert ray.get(sampler.differences.remote(weights), timeout=300) == []
    lost, pid = source.weights.remote(), ray.get(source.pid.remote())
    ray.kill(source)
    for _ in range(3000):
        if os.path.exists(f"/proc/{pid}/fd/0"):
            time.sleep(0.01)
    with pytest.raises(ray.exceptions.RayError):
        ray.get(sampler.differences.remote(lost), timeout=300)
    other = trainer("slingrail")
    assert ray.get(sampler.differences.remote(other.weights.remote()), timeout=300) == []


def test_reads_through_nixl_outlast_the_notification_limit():
    source, sampler = trainer("nixl"), Sampler.remote()
    for _ in range(60):
        assert (
            ray.get(sampler.differences.remote(source.weights.remote(True), True), timeout=300)
            == []
        )
    assert status_of(source)["notifications"]["dropped"] > 0
