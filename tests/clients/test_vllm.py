"""Two vLLM servers, prefill and decode, against the tokens that one gives alone."""

import contextlib
import json
import os
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

MODEL = os.environ["CLIENTS_MODEL"]
TIME_LIMIT = 900
PROMPTS = [
    "The harbour town woke early. Fishermen hauled their nets, bakers lit their ovens, and " * 6,
    "Here is a list of the planets, in order from the sun, each with one fact about it. " * 9,
]


class Server:
    def __init__(self, stack, folder, number, role):
        self.url, self.log = f"http://127.0.0.1:{8100 + number}", folder / f"{role}.log"
        transfer = {
            "kv_connector": "NixlConnector",
            "kv_role": role,
            "kv_buffer_device": "cpu",
            "kv_connector_extra_config": {"backends": ["SLINGRAIL"], "kv_lease_duration": 300},
        }
        command = ["vllm", "serve", MODEL, f"--port={8100 + number}", "--host=127.0.0.1"]
        command += ["--enforce-eager", "--dtype=float32", "--max-model-len=512", "--max-num-seqs=4"]
        command += ["--no-enable-prefix-caching", f"--kv-transfer-config={json.dumps(transfer)}"]
        variables = {
            "PYTHONPATH": f"{folder}:{Path(__file__).parent}",
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(5600 + number),
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "SLINGRAIL_PROVIDER": "tcp",
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )
        stack.callback(self.stop)

    def stop(self):
        print(self.log.read_text()[-12000:])
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def wait_until_up(self):
        for _ in range(TIME_LIMIT):
            assert self.process.poll() is None, "the server has ended"
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"{self.url}/health", timeout=10).close()
            time.sleep(1)
        pytest.fail("the server did not start")

    def complete(self, prompt, tokens, **more):
        body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"return_token_ids": True, "ignore_eos": True} | more
        request = urllib.request.Request(
            f"{self.url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=TIME_LIMIT) as answer:
            return json.load(answer)

    def metric(self, name):
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=TIME_LIMIT) as answer:
            lines = answer.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


@pytest.fixture
def servers(tmp_path):
    plugin = tmp_path / "cpu_kernels-0.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: cpu-kernels\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        "[vllm.general_plugins]\ncpu_kernels = cpu_kernels:install\n"
    )
    with contextlib.ExitStack() as stack:
        started = [Server(stack, tmp_path, *it) for it in enumerate(["kv_producer", "kv_consumer"])]
        for server in started:
            server.wait_until_up()
        yield started


def engines():
    found = json.loads(subprocess.check_output(["slingrail", "metrics", "--json"]))["engines"]
    # Ray's tests leave an engine in this process.
    return [engine for engine in found if engine["pid"] != os.getpid()]


def carried():
    rails = [rail for engine in engines() for rail in engine["rails"]]
    return sum(rail["counters"]["bytes"] for rail in rails if rail["provider"] == "tcp")


def test_prefill_and_decode_give_the_tokens_of_one_server(servers):
    prefill, decode = servers
    config = json.loads(Path(MODEL, "config.json").read_text())
    head = config["hidden_size"] // config["num_attention_heads"]
    token_bytes = config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head * 4
    assert len(engines()) == 2

    for prompt in PROMPTS:
        before = carried()
        alone = prefill.complete(prompt, 16)
        assert carried() == before
        handed = prefill.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})
        joint = decode.complete(prompt, 16, kv_transfer_params=handed["kv_transfer_params"])
        tokens = alone["choices"][0]["token_ids"]
        assert joint["choices"][0]["token_ids"] == tokens and len(set(tokens)) > 8
        assert carried() - before >= (alone["usage"]["prompt_tokens"] - 1) * token_bytes

    # Decode would compute a prompt again if its transfer had failed.
    assert sum(engine["transfers"]["done"] for engine in engines()) == len(PROMPTS)
    assert sum(engine["transfers"]["failed"] for engine in engines()) == 0
    assert decode.metric("vllm:external_prefix_cache_hits_total") > 200
