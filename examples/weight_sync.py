"""Moves a model's weights from a trainer process to two samplers, and checks every tensor.

With no arguments the model is a GPT-2-sized transformer made here, on a GPU if there is one.
"""

import argparse
import hashlib
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

import slingrail

SAMPLERS = 2


def build_model(arguments: argparse.Namespace, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    if arguments.model:
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    else:
        layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
        model = torch.nn.Sequential(
            torch.nn.Embedding(50257, 768),
            torch.nn.TransformerEncoder(layer, 12),
            torch.nn.Linear(768, 50257, bias=False),
        )
        model[2].weight = model[0].weight
    return model.to(arguments.device, torch.bfloat16)


def digests(model: torch.nn.Module) -> dict[str, bytes]:
    found = {}
    for name, tensor in model.state_dict().items():
        data = bytearray(tensor.nbytes + 1)
        torch.frombuffer(data, dtype=torch.uint8)[1:].copy_(tensor.flatten().view(torch.uint8))
        found[name] = hashlib.blake2b(data).digest()
    return found


def sampler(number: int, trainer: Connection, arguments: argparse.Namespace) -> None:
    model = build_model(arguments, seed=number)
    with slingrail.Engine(f"sampler {number}", provider=arguments.provider) as engine:
        weights = engine.register(model.state_dict())
        transfer = weights.read(engine.load(trainer.recv()), post=False)
        trainer.send("ready")
        while trainer.recv():
            start = time.perf_counter()
            transfer.post().wait()
            trainer.send((transfer.nbytes, time.perf_counter() - start))
            trainer.recv()
            trainer.send(digests(model))


def train(arguments: argparse.Namespace, samplers: list[Connection]) -> None:
    def ask(question: object) -> list[Any]:
        for pipe in samplers:
            pipe.send(question)
        return [pipe.recv() for pipe in samplers]

    model = build_model(arguments, seed=0)
    with slingrail.Engine("trainer", provider=arguments.provider) as engine:
        weights = engine.register(model.state_dict())
        ask(weights.metadata)
        for step in range(1, arguments.steps + 1):
            for parameter in model.parameters():
                parameter.data.add_(0.01 * step)
            # This also waits for the GPU, as a trainer must before it says that weights are ready.
            wanted, times = digests(model), ask("read")
            for number, found in enumerate(ask("check"), 1):
                if wrong := [name for name in wanted if found[name] != wanted[name]]:
                    sys.exit(f"error: sampler {number} has wrong bytes in {', '.join(wrong)}")
            size, seconds = times[0][0], max(seconds for _, seconds in times)
            print(
                f"Step {step}: {size / 1e6:.0f} MB to each of {SAMPLERS} samplers in "
                f"{seconds * 1e3:.1f} ms, {SAMPLERS * size / seconds / 1e9:.1f} GB/s in all"
            )
        for pipe in samplers:
            pipe.send(None)
    print(f"Verified all {len(wanted)} tensors in each sampler, after every step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a model on the hub or in a folder; needs transformers")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, choices=range(1, 101), default=3, metavar="1..100")
    parser.add_argument("--provider", default="shm", help="auto uses the network too")
    arguments = parser.parse_args()
    context, pipes, children = multiprocessing.get_context("spawn"), [], []
    for number in range(1, SAMPLERS + 1):
        ours, theirs = context.Pipe()
        children.append(
            context.Process(target=sampler, args=(number, theirs, arguments), daemon=True)
        )
        children[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        train(arguments, pipes)
    except (EOFError, BrokenPipeError, ConnectionResetError):
        sys.exit("error: a sampler has ended; the cause is above")
    except slingrail.Error as error:
        sys.exit(f"error: {error}")
    for child in children:
        child.join()


if __name__ == "__main__":
    main()
