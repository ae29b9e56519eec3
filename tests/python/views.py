"""Random memory, and random views of it."""

import numpy as np


def noise(*shape, dtype="u2", seed=0):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size)), dtype).reshape(shape)


def scrambled(random, shape, dtype):
    """Some memory, and a view of it with this shape: permuted, padded, and sometimes reversed."""
    order = random.permutation(len(shape))
    pads = random.choice([0, 0, 0, 1, 8], len(shape))
    memory = noise(*(np.array(shape) + pads)[order], dtype=dtype, seed=random.integers(1 << 30))
    view = memory.transpose(np.argsort(order))[tuple(slice(pad, None) for pad in pads)]
    return memory, view[tuple(slice(None, None, random.choice([1] * 5 + [-1])) for _ in shape)]
