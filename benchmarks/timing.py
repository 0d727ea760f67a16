"""Timing pieces of work side by side."""

import platform
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
Work = Callable[[], object]


def hardware() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return f"{names[0].partition(': ')[2] if names else platform.processor()}, {torch.get_num_threads()} threads"


def seconds_of(work: Work, repeats: int) -> float:
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def compare(title: str, rows: dict[str, Work], clips: int, rounds: int, *, repeats: int = 1, warm_up: int = 1) -> None:
    """Print each row's median and range, and the median and quartiles of its ratio to the first row in a round."""
    for work in rows.values():
        for _ in range(warm_up):
            work()
    # In a new order each round, since a row leaves the caches and the allocator to the next.
    orders = [random.sample(list(rows), len(rows)) for _ in range(rounds)]
    times = [{name: seconds_of(rows[name], repeats) for name in order} for order in orders]
    print(f"\n{title}; batch {clips}, {rounds} rounds\n")
    print("| Row | Median, ms | Range, ms | Clips a second | Relative time (quartiles) | Relative speed |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in rows:
        own = [1000 * one[name] for one in times]
        ratios = torch.tensor([one[name] / one[next(iter(rows))] for one in times])
        median, (low, ratio, high) = statistics.median(own), ratios.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
        print(
            f"| {name} | {median:.1f} | {min(own):.1f}–{max(own):.1f} | {1000 * clips / median:.1f} "
            f"| {ratio:.3f}× ({low:.3f}–{high:.3f}) | {1 / ratio:.2f}× |",
            flush=True,
        )
