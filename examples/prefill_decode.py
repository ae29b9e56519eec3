#!/usr/bin/env python3
"""Splits a language model's work between two processes, as a disaggregated server does.

One process runs the prompt's prefill. The other never sees the prompt: it pulls the KV cache
through NIXL and slingrail, and decodes from there. Its tokens must equal a single process's.
It needs torch, transformers, NIXL and `slingrail install`, and fetches the model from Hugging Face.
"""

import argparse
import inspect
import multiprocessing
import os
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")

import torch
from nixl import nixl_agent, nixl_agent_config
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

BACKEND = "SLINGRAIL"
TIMEOUT_SECONDS = 60
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A supercomputer has thousands of nodes. The network between them matters because"


@dataclass
class Offer:
    """What prefill tells decode. The cache itself is not in it."""

    metadata: bytes
    descriptors: bytes
    shapes: list[tuple[int, ...]]
    first_token: int


def load_model(options: argparse.Namespace) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(options.model)
    return model.to(options.device).eval()


def start_agent(name: str, tensors: list[torch.Tensor], options: argparse.Namespace) -> Any:
    agent = nixl_agent(name, nixl_agent_config(backends=[]))
    if BACKEND not in agent.get_plugin_list():
        sys.exit(f"NIXL does not find the backend {BACKEND}; run `slingrail install`")
    agent.create_backend(BACKEND, {"provider": options.provider})
    agent.register_memory(tensors)
    return agent


def step(model: Any, tokens: list[int], cache: Any) -> int:
    """Adds `tokens` to `cache`, and returns the likeliest next token."""
    inputs = torch.tensor([tokens], device=model.device)
    # Recent releases of transformers have renamed this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with torch.no_grad():
        return int(model(inputs, use_cache=True, **{name: cache}).logits[0, -1].argmax())


def continue_from(model: Any, first_token: int, cache: Any, count: int) -> list[int]:
    tokens = [first_token]
    while len(tokens) < count:
        tokens.append(step(model, tokens[-1:], cache))
    return tokens


def prefill(options: argparse.Namespace, prompt: list[int], channel: Connection) -> None:
    cache: Any = DynamicCache()
    first_token = step(load_model(options), prompt, cache)
    tensors = [half.contiguous() for layer in cache.layers for half in (layer.keys, layer.values)]
    if tensors[0].is_cuda:
        torch.cuda.synchronize()  # A NIC does not follow a stream.
    agent = start_agent("prefill", tensors, options)
    descriptors = agent.get_serialized_descs(agent.get_xfer_descs(tensors))
    shapes = [tuple(tensor.shape) for tensor in tensors]
    channel.send(Offer(agent.get_agent_metadata(), descriptors, shapes, first_token))

    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not agent.get_new_notifs():
        if time.monotonic() > deadline:
            sys.exit("decode did not pull the cache")
        time.sleep(0.01)
    # A server would free the request's blocks here, and stay up.
    channel.recv()


def pull_cache(model: Any, offer: Offer, options: argparse.Namespace) -> Any:
    tensors = [torch.empty(shape, dtype=model.dtype, device=model.device) for shape in offer.shapes]
    agent = start_agent("decode", tensors, options)
    agent.add_remote_agent(offer.metadata)
    local, remote = agent.get_xfer_descs(tensors), agent.deserialize_descs(offer.descriptors)
    request = agent.initialize_xfer("READ", local, remote, "prefill", b"pulled")
    state = agent.transfer(request)
    while state == "PROC":  # slingrail's timeout bounds this.
        state = agent.check_xfer_state(request)
    if state != "DONE":
        sys.exit("the transfer failed")
    request.release()
    print(f"Pulled {len(tensors)} tensors, {sum(t.nbytes for t in tensors):,} bytes")

    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name or a directory")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--device", default="cpu", help="torch's name, such as cuda:0")
    parser.add_argument("--provider", default="shm", help="the default, shm, uses no network")
    options = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(options.prompt)
    if not prompt or options.tokens < 2:
        parser.error("it takes a prompt, and at least 2 tokens, since prefill yields the first")
    model = load_model(options)

    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    other = context.Process(target=prefill, args=(options, prompt, far), daemon=True)
    other.start()
    far.close()
    try:
        offer = near.recv()
    except EOFError:
        sys.exit("the prefill process ended early")
    pulled = pull_cache(model, offer, options)
    near.send("done")
    other.join()
    if other.exitcode:
        sys.exit(f"the prefill process ended with status {other.exitcode}")
    split = continue_from(model, offer.first_token, pulled, options.tokens)

    cache = DynamicCache()
    single = continue_from(model, step(model, prompt, cache), cache, options.tokens)
    print(f"Two processes: {tokenizer.decode(split)!r}")
    print(f"One process:   {tokenizer.decode(single)!r}")
    if split != single:
        sys.exit("the tokens differ")
    print(f"All {len(split)} tokens are equal")


if __name__ == "__main__":
    main()
