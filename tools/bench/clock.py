"""The one clock that times every contender, and the lock that gives a process the GPU to itself."""

import fcntl
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

BUDGET_MS = 150
# Each call is queued behind a kernel that spins for this long, so that launching it costs nobody anything.
HEAD_START_CYCLES = 500_000


@contextmanager
def gpu_turn(folder: Path, shared: bool = False) -> Iterator[None]:
    """Work that is not timed, such as loading weights, can share its turn."""
    with (folder / "gpu.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


def _times_ms(call: Callable[[], object], runs: int) -> list[float]:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(runs)]
    for start, end in events:
        torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def median_ms(call: Callable[[], object]) -> float:
    """The median time between CUDA events around one call. Uneven times are taken again, twice at most."""
    runs = min(max(round(BUDGET_MS / min(_times_ms(call, 3))), 11), 101)
    medians = []
    for _ in range(3):
        time.sleep(0.2)  # the GPU's clock recovers from the work before
        low, median, high = statistics.quantiles(_times_ms(call, runs))
        medians.append(median)
        if high < 1.15 * low:
            break
    return min(medians)
