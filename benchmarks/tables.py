"""Figures with their uncertainty, and tables in Markdown."""

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

Row = dict[str, str]


def interval_of_ratio(numerators: pd.Series, denominators: pd.Series) -> tuple[float, float]:
    """The 95% interval of the ratio of two sums, from resampling their pairs of terms."""
    result = bootstrap(
        (numerators.to_numpy(), denominators.to_numpy()),
        lambda top, bottom, axis: top.sum(axis) / bottom.sum(axis),
        paired=True,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return result.confidence_interval


def mean_and_interval(clips: pd.DataFrame, column: str, sign: str = "") -> str:
    """A column's mean in percent, with an interval that resamples sources, whose clips are not independent."""
    if clips.empty:
        return ""
    by_source = clips.groupby("source")[column]
    low, high = interval_of_ratio(by_source.sum(), by_source.size())
    return f"{100 * clips[column].mean():{sign}.1f} ({100 * low:{sign}.1f} to {100 * high:{sign}.1f})"


def mean_and_range(shares: pd.Series) -> str:
    """The mean of one share a seed in percent, with the lowest and the highest."""
    percentages = 100 * shares.dropna()
    if percentages.empty:
        return ""
    if len(percentages) == 1:
        return f"{percentages.mean():.1f}"
    return f"{percentages.mean():.1f} ({percentages.min():.1f} to {percentages.max():.1f})"


def rows_by_omega(lines: list[list[dict[str, float]]]) -> list[Row]:
    """One row for each ω, over the seeds. A seed's line has a dict of shares for each ω, with the key "ω"."""
    figures = pd.concat(pd.DataFrame(line) for line in lines)
    rows = []
    for omega, at_omega in figures.groupby("ω"):
        cells = {name: mean_and_range(shares) for name, shares in at_omega.drop(columns="ω").items()}
        rows.append({"ω": f"{omega:g}", **cells})
    return rows


def print_table(title: str, rows: list[Row]) -> None:
    """Print the rows under a title. A cell that a row lacks stays empty."""
    table = pd.DataFrame(rows).fillna("")
    rule = ["---"] * len(table.columns)
    print(f"\n{title}\n")
    for cells in [table.columns, rule, *table.to_numpy()]:
        print(f"| {' | '.join(cells)} |", flush=True)
