"""The descriptions of parameters that many public functions share."""

import re
from collections.abc import Callable
from textwrap import indent

_PLACEHOLDER = re.compile(r"^(?P<margin> *)\{(?P<names>.*)\}$", re.MULTILINE)  # a line such as "{adata, key}"

_PARAMETERS = {
    "adata": "A fitted object.",
    "layer": "The layer that holds the counts, if they are neither in `X` nor where nbvcp last had them.",
    "key": "The key of the fit.",
    "rng": "Seeds the random draws.",
    "copy": "Return a changed copy, and leave the object alone.",
    "ax": "The axes to draw in; by default those of a new figure.",
    "show": "Whether to show the plot, and so return nothing; by default `sc.settings.autoshow`.",
}


def documented[Function: Callable[..., object]](function: Function) -> Function:
    """Fill in the descriptions, wherever a line of the docstring has the parameters' names in braces."""

    def describe(line: re.Match[str]) -> str:
        descriptions = [f"{name}\n    {_PARAMETERS[name]}" for name in line["names"].split(", ")]
        return indent("\n".join(descriptions), line["margin"])

    function.__doc__ = _PLACEHOLDER.sub(describe, function.__doc__ or "")
    return function
