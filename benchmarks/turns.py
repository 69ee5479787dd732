"""Time contenders in turns, so that a machine's changing speed falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate

import torch


def seconds(work: Callable[[], object]) -> float:
    """The wall time of `work`, with all that it queued on a GPU."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def take_turns(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each timer's results, after a round that warms up. The order is reversed in every other round."""
    results: dict[str, list[float]] = {name: [] for name in timers}
    for number in range(rounds + 1):
        for name in reversed(list(timers)) if number % 2 else timers:
            results[name].append(timers[name]())
    return {name: times[1:] for name, times in results.items()}


def report(title: str, results: Mapping[str, list[float]]) -> None:
    """Print each contender's time, and its ratio to the first's, round by round."""
    print(title)
    first = next(iter(results.values()))
    for name, times in results.items():
        ratios = [own / other for own, other in zip(times, first, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        spread = "" if times is first else f"{middle:8.3f} × (quartiles {low:.3f} to {high:.3f})"
        print(f"  {name:26}{statistics.median(times):8.3f} s{spread}", flush=True)


def peak_megabytes(work: Callable[[], object], device: torch.device) -> float:
    """The most that torch holds on `device` during `work`, beyond what it held before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [e.nbytes() for e in events if e.name() == "[memory]" and e.device_type().name == device.type.upper()]
    return max(accumulate(changes)) / 1e6
