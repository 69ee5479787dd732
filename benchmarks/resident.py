"""Peak memory as the system sees it, for work that allocates outside torch, as decoders do. It is NaN off Linux."""

import ctypes
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path


def _megabytes(name: str) -> float:
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def watch_growth() -> Callable[[], float]:
    """A function that tells by how many megabytes, at most, this process has grown since this call."""
    if sys.platform != "linux":
        return lambda: float("nan")
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # or memory freed earlier would hide what is needed now
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _megabytes("VmRSS")
    return lambda: _megabytes("VmHWM") - before


def growth(work: Callable[[], object]) -> float:
    grown = watch_growth()
    work()
    return grown()


def report_growth(megabytes: Mapping[str, float]) -> None:
    print("  the process grows by:", "; ".join(f"{name} {size:,.0f} MB" for name, size in megabytes.items()))
