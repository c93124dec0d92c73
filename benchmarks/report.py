"""Results as Markdown, ready to copy into the manual."""

from numbers import Integral

import numpy as np
import pandas as pd

DIGITS = 2


def as_text(value, digits=DIGITS):
    if isinstance(value, str | bool | np.bool_):
        return str(value)
    if pd.isna(value):
        return ""
    if isinstance(value, Integral):
        return f"{value:,}"
    return f"{value:z,.{digits}f}"


def as_name(label):
    """Join the levels of a row's or a column's label."""
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def as_table(rows):
    """Make a table from a dictionary of rows, each a dictionary of values."""
    return pd.DataFrame.from_dict(rows, orient="index").reindex(list(rows))


def show(title, table, digits=DIGITS):
    """Print a data frame, or a dictionary of rows. `digits` is one number, or a dictionary with some columns' own."""
    if isinstance(table, dict):
        table = as_table(table)
    if isinstance(digits, int):
        digits = dict.fromkeys(table.columns, digits)
    lines = [["", *map(as_name, table.columns)], ["---", *["--:"] * table.shape[1]]]
    for label, row in table.astype(object).iterrows():
        cells = [as_text(value, digits.get(column, DIGITS)) for column, value in row.items()]
        lines.append([as_name(label), *cells])
    print(f"\n### {title}\n")
    for cells in lines:
        print(f"| {' | '.join(cells)} |", flush=True)


def show_results(title, results, digits=DIGITS):
    """Print a dictionary of single results."""
    show(title, {name: {"Result": as_text(result, digits)} for name, result in results.items()})


def say(sentence):
    print(f"\n{sentence}", flush=True)


def span(values, digits=DIGITS):
    """Return the range of the values, as in "0.17 to 0.97"."""
    values = pd.Series(np.ravel(values), dtype=float)
    lowest = as_text(values.min(), digits)
    highest = as_text(values.max(), digits)
    return lowest if lowest == highest else f"{lowest} to {highest}"


def mean_and_span(values, digits=DIGITS):
    return f"{as_text(values.mean(), digits)} ({span(values, digits)})"


def geometric_mean_and_span(ratios):
    mean = np.exp(np.log(ratios).mean())
    return f"{as_text(mean)} ({span(ratios)})"
