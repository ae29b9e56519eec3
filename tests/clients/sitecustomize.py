"""Runs first in each process of a vLLM server, which has this folder on its PYTHONPATH."""

import gc

# Collecting less often takes a fifth off the time that its imports take.
gc.set_threshold(50_000)
