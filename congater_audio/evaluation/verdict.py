"""A sweep in plain words: which ω to use, what it costs, and what is doubtful. A `line` starts at ω = 0."""

from collections.abc import Iterable, Sequence

import pandas as pd

from ..measures.intervals import bounded
from .tables import cell, is_share, percent, spanned, spelt

_LEAST_REMOVAL = 0.25
_NOTABLE_CHANGE, _NOTABLE_LEAKAGE = 0.01, 0.05


def kept_columns(columns: Iterable[str]) -> list[str]:
    return [column[len("readable[") : -1] for column in columns if column.startswith("readable[")]


def direction(metric: str | None) -> int:
    """1 if a higher score is better, −1 if a lower one is, and 0 if its name does not say."""
    name = metric or ""
    return name.endswith(("accuracy", "precision", "recall", "r_squared")) - name.endswith(
        ("error_rate", "error", "loss")
    )


def verdict_on(line: pd.DataFrame, domain: str, metric: str | None, unmeasured: str | None) -> str:
    """A lower ω closes a subset of the directions, so it never hides more, whatever a probe happens to read there."""
    first, row, omega, leakage = line.iloc[0], line.iloc[-1], f"omega[{domain}]", f"leakage[{domain}]"
    hiding = unmeasured
    if unmeasured is None and leakage in line:
        hiding = f"Even ω = {row[omega]:g} does not clearly hide {domain}: a probe reads {percent(row[leakage])}."
        if row[f"removed_low[{domain}]"] > 0:
            hiding = (
                f"To hide {domain}, use ω = {row[omega]:g}. A probe then reads {percent(row[leakage])} instead of "
                f"{percent(first[leakage])}, where chance is {percent(first[f'chance[{domain}]'])}, so "
                f"{percent(row[f'removed[{domain}]'])} of the leakage is gone. {_costs(first, row, metric)}"
            )
    return " ".join(filter(None, [hiding, _best_for_task(line, domain, metric or "")]))


def verdict_together(line: pd.DataFrame, domains: Sequence[str], metric: str | None) -> str:
    first, last = line.iloc[0], line.iloc[-1]
    shares = {domain: last.get(f"removed[{domain}]") for domain in domains}
    gone = " and ".join(f"{percent(share)} of {domain}" for domain, share in shares.items() if pd.notna(share))
    removal = f"this much of the leakage is gone: {gone}" if gone else "no removal was measured"
    return f"With all dials at {last[f'omega[{domains[0]}]']:g}, {removal}. {_costs(first, last, metric)}"


def _costs(first: pd.Series, row: pd.Series, metric: str | None) -> str:
    parts = [f"{spelt(metric)} {movement(first, row, metric)}"] if metric and pd.notna(row[metric]) else []
    for name in kept_columns(row.index):
        before, after = (percent(one[f"readable[{name}]"]) for one in (first, row))
        parts.append(f"a probe reads {name} at {after} instead of {before}")
    return f"The cost: {'; '.join([*parts, percent(row['kept']) + ' of the other variance is kept'])}."


def movement(first: pd.Series, row: pd.Series, metric: str, clips: str = "") -> str:
    before, after = (cell(metric, one[metric + clips]) + "%" * is_share(metric) for one in (first, row))
    return f"goes from {before} to {after}, a change of {spanned(row, f'{metric}_change{clips}')}"


def _best_for_task(line: pd.DataFrame, domain: str, metric: str) -> str | None:
    """On the values that training did not have, if there are any: those are what the dial is to help with."""
    if not (sign := direction(metric)) or line[metric].isna().all():
        return None
    clips = f"[{domain} unseen]" if f"{metric}_change[{domain} unseen]" in line else ""
    goal = spelt(metric) + (f" on unseen values of {domain}" if clips else "")
    change, low, high = bounded(f"{metric}_change{clips}")
    if not len(gains := line[sign * line[low if sign > 0 else high] > 0]):
        return f"For {goal} alone, leave {domain} at ω = 0: no other value is clearly better."
    best = gains.loc[(sign * gains[change]).idxmax()]
    omega, moves = best[f"omega[{domain}]"], movement(line.iloc[0], best, metric, clips)
    return f"For {goal}, turn {domain} to ω = {omega:g}: it {moves}. These clips chose that ω, so confirm it on others."


def doubts_about(line: pd.DataFrame, domain: str, metric: str | None, *, erases: bool) -> list[str]:
    """What the headline of a domain's line would leave unsaid, at its highest ω."""
    first, last = line.iloc[0], line.iloc[-1]
    found = [_cost(first, last, domain, metric or "")]
    if erases and pd.notna(last.get(f"removed[{domain}]")):
        found += [_weak_removal(first, last, domain), _hiding(last, domain)]
    return [message for message in found if message is not None and len(line) > 1]


def _weak_removal(first: pd.Series, last: pd.Series, domain: str) -> str | None:
    before, after, chance = first[f"leakage[{domain}]"], last[f"leakage[{domain}]"], first[f"chance[{domain}]"]
    omega = last[f"omega[{domain}]"]
    reads = (
        f"a probe reads {percent(after)} at ω = {omega:g}, {percent(before)} at ω = 0 and {percent(chance)} by chance"
    )
    if omega == 1 and after - chance >= _NOTABLE_LEAKAGE and last[f"removed[{domain}]"] < _LEAST_REMOVAL:
        return f"Removal of {domain} has failed: {reads}. Leave fewer channels open, or fit on more clips."
    if not last[f"removed_low[{domain}]"] > 0:
        return f"Removal of {domain} is within noise: {reads}. Sweep more clips to tell."
    if after < chance / 2 and last[f"leakage_high[{domain}]"] < chance:
        why = "That happens when a value has each sound only once, and it can cover real leakage"
        return f"Leakage of {domain} is far below chance: {reads}. {why}. Sweep more clips."
    return None


def _hiding(last: pd.Series, domain: str) -> str | None:
    plain = max(last.get(f"leakage_{probe}[{domain}]", 1.0) for probe in ("linear", "two_layer"))
    if not last[f"leakage_low[{domain}]"] > plain + _NOTABLE_LEAKAGE:
        return None
    return (
        f"The gates partly hide {domain} instead of removing it: probes read {percent(plain)}, but "
        f"{percent(last[f'leakage[{domain}]'])} after whitening. The default objective erases directions."
    )


def _cost(first: pd.Series, last: pd.Series, domain: str, metric: str) -> str | None:
    if not (sign := direction(metric)):
        return None
    loss, least = -sign * last[f"{metric}_change"], -sign * last[f"{metric}_change_{'high' if sign > 0 else 'low'}"]
    if not (loss > _NOTABLE_CHANGE * (1 if is_share(metric) else abs(first[metric])) and least > 0):
        return None
    return (
        f"Turning {domain} to {last[f'omega[{domain}]']:g} costs {cell(metric, loss)}{' points' * is_share(metric)} of "
        f"{spelt(metric)}: it {movement(first, last, metric)}. Use a lower ω, or leave more channels open."
    )
