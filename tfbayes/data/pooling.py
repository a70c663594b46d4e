"""Fewer, weighted rows that give the same sum as the rows of the data.

Equal rows become one. Where a row's term is linear in some columns, rows that agree in the other
columns become their mean. Where it is quadratic, they become a few rows with the same mean and
scatter, which are their sufficient statistics.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import scipy.linalg

# Pooling must leave at most this share of the rows, to be worth a program of its own.
_MOST_LEFT = 0.6


def pool(columns: list[np.ndarray], degree: Callable[[Sequence[int]], float]) -> tuple | None:
    """Pooled columns and their weights. `degree` is a term's polynomial degree in some columns."""
    tables, count = [each.reshape(len(each), -1) for each in columns], len(columns[0])
    floats = [at for at, k in enumerate(tables) if k.dtype.kind == "f" and np.isfinite(k).all()]
    choices: list[list[int]] = [[]]
    for at in sorted(floats, key=lambda at: -len(pd.unique(tables[at][:4096].ravel()))):
        if degree([*choices[-1], at]) <= 2:
            choices.append([*choices[-1], at])
    plans = []
    for chosen in choices:
        groups = _groups([k for at, k in enumerate(tables) if at not in chosen], count)
        each = 1 if degree(chosen) <= 1 else 1 + sum(tables[at].shape[1] for at in chosen)
        plans.append((np.minimum(np.bincount(groups), each).sum(), chosen, groups, each))
    size, chosen, groups, each = min(plans, key=lambda plan: plan[0])
    if size > _MOST_LEFT * count:
        return None
    numbers = np.concatenate([np.zeros((count, 0)), *(tables[at] for at in chosen)], 1)
    sources, summaries, weights = _summarise(numbers, groups, each)
    # Pad to a standard length, to avoid recompiling: repeat the last row, and divide its weight.
    extra = -len(weights) % 2 ** max(len(weights).bit_length() - 4, 0)
    rows = np.minimum(np.arange(len(weights) + extra), len(weights) - 1)
    pooled = [column[sources[rows]] for column in columns]
    ends = np.cumsum([tables[at].shape[1] for at in chosen], dtype=int)
    for at, part in zip(chosen, np.split(summaries[rows], ends, 1), strict=False):
        pooled[at] = part.reshape(pooled[at].shape).astype(pooled[at].dtype)
    return pooled, (weights / np.bincount(rows))[rows]


def _groups(tables: list[np.ndarray], count: int) -> np.ndarray:
    """Number the distinct rows. Once most rows differ, give every row a number of its own."""
    groups = np.zeros(count, np.int64)
    for column in (column for table in tables for column in table.T):
        codes, levels = pd.factorize(column, use_na_sentinel=False)
        groups, distinct = pd.factorize(groups * len(levels) + codes)
        if len(distinct) > _MOST_LEFT * count:
            return np.arange(count)
    return groups


def _summarise(numbers: np.ndarray, groups: np.ndarray, each: int) -> tuple[np.ndarray, ...]:
    """Replace each group by up to `each` rows. Gives their source rows, numbers and weights."""
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    starts, numbers = np.cumsum(sizes) - sizes, numbers[order]
    means = np.add.reduceat(numbers, starts) / sizes[:, None]
    if each == 1:
        return order[starts], means, sizes.astype(float)
    corners = scipy.linalg.helmert(each).T  # Orthonormal columns, each with a mean of zero.
    for start, size, mean in zip(*(k[sizes > each] for k in (starts, sizes, means)), strict=True):
        root = np.linalg.qr(numbers[start : start + size] - mean, "r")
        numbers[start : start + each] = mean + math.sqrt(each / size) * corners @ root
    kept = np.arange(len(order)) - np.repeat(starts, sizes) < each
    return order[kept], numbers[kept], np.repeat(np.maximum(sizes / each, 1), sizes)[kept]
