"""Which kinds of kernel a piece of work spends its time in, on a CPU."""

import re
import time
from collections.abc import Callable

import torch

KERNELS = {
    "products": r"::(add|b|baddb)?mm$|conv(olution|2d)",
    "attention": "scaled_dot_product",
    "optimiser": "_fused_|_foreach_|vector_norm",
    "other kernels": "aten::",
    "not kernels": "",
}


def watch_kernels() -> Callable[[], str]:
    """A function that tells how the time since this call was spent."""
    (profiler := torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])).start()
    began = time.perf_counter()

    def summary() -> str:
        whole, spent = time.perf_counter() - began, dict.fromkeys(KERNELS, 0.0)
        profiler.stop()
        for event in profiler.key_averages():
            kind = next(kind for kind, pattern in KERNELS.items() if re.search(pattern, event.key))
            spent[kind] += event.self_cpu_time_total / 1e6
        return f"{whole:.2f} s: " + ", ".join(
            f"{kind} {taken / whole:.0%}" for kind, taken in list(spent.items())[:-1]
        )

    return summary
