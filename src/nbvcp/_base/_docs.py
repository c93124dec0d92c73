"""The descriptions of parameters that many public functions share."""

import re
from collections.abc import Callable
from textwrap import indent
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_PARAMETERS = {
    "adata": "A fitted object.",
    "layer": "The layer that holds the counts, if they are neither in `X` nor where nbvcp last had them.",
    "key": "The key of the fit.",
    "rng": "Seeds the random draws.",
    "copy": "Return a changed copy, and leave the object alone.",
    "ax": "The axes to draw in; by default those of a new figure.",
    "show": "Whether to show the plot, and so return nothing; by default `sc.settings.autoshow`.",
}


def documented(function: F) -> F:
    """Fill in the descriptions, wherever a line of the docstring has the parameters' names in braces."""

    def describe(line: re.Match[str]) -> str:
        return indent("\n".join(f"{name}\n    {_PARAMETERS[name]}" for name in line[2].split(", ")), line[1])

    function.__doc__ = re.sub(r"(?m)^( *)\{(.*)\}$", describe, function.__doc__ or "")
    return function
