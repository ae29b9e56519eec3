"""Bounded waits."""

import os
import time

# Seconds. It only turns a hang into a failure, so it leaves room for a very busy machine.
TIME_LIMIT = int(os.environ.get("NIXL_TEST_TIMEOUT", "120"))
# Seconds: the `timeout` of tests that wait for it. The others set one that they never reach.
SHORT_TIMEOUT = 3


def wait_until(condition, what):
    """Gives the first true result of `condition`."""
    deadline = time.monotonic() + TIME_LIMIT
    pause = 0.0001
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {TIME_LIMIT} s for {what}")
        time.sleep(pause)
        pause = min(2 * pause, 0.005)
    return result
