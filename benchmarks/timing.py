"""Timing pieces of work side by side."""

import random
import time
from collections.abc import Callable

import pandas as pd
import torch
from tables import print_table

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
Work = Callable[[], object]


def now() -> float:
    """With a GPU, the time once it has finished. Otherwise processor time, which other programs disturb less."""
    if ON_GPU:
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time()


def compare_times(title: str, works: dict[str, Work], rounds: int, *, warm_up: bool = True) -> None:
    """Print each work's median time, and the median and quartiles of its ratio to the first work's in a round."""
    if warm_up:
        for work in works.values():
            work()

    seconds = pd.DataFrame(index=range(rounds), columns=list(works), dtype=float)
    for round_number in range(rounds):
        # In a new order each round, since a work leaves the caches and the allocator to the next.
        for name in random.sample(list(works), len(works)):
            began = now()
            works[name]()
            seconds.loc[round_number, name] = now() - began

    ratios = seconds.div(seconds.iloc[:, 0], axis="index")
    rows = []
    for name in works:
        low, median, high = ratios[name].quantile([0.25, 0.5, 0.75])
        milliseconds = f"{1000 * seconds[name].median():,.1f}"
        rows.append({"Work": name, "ms": milliseconds, "Ratio (quartiles)": f"{median:.2f}× ({low:.2f}–{high:.2f})"})
    print_table(f"{title}; {rounds} rounds", rows)
