"""The scale of capture, which counts alone do not determine."""

from dataclasses import dataclass

import numpy as np

from ._options import positive
from ._statistics import Statistics

ASSUMED_MEAN_CAPTURE = 0.1
_ASSUMED_DEEPEST = 0.95


@dataclass(frozen=True, kw_only=True)
class Scale:
    """What the user knows of the scale: at most one of these."""

    mean_capture: float | None
    molecules_per_cell: float | None
    spike_ins: np.ndarray | None  # input molecules per cell; NaN for ordinary genes
    capture_prior: tuple[float, float] | None

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None]
        if len(given) > 1:
            names = " and ".join(f"`{name}`" for name in given).replace("capture_prior", "priors.capture")
            raise ValueError(f"{names} each set the scale of capture: pass only one.")
        if self.mean_capture is not None:
            positive(self.mean_capture, "mean_capture", most=1)
        if self.molecules_per_cell is not None:
            positive(self.molecules_per_cell, "molecules_per_cell")

    @property
    def kind(self) -> str:
        if self.spike_ins is not None:
            return "spike-ins"
        return "given" if self.mean_capture or self.molecules_per_cell or self.capture_prior else "assumed"

    def known_mean(self, statistics: Statistics, real_cells: np.ndarray) -> float | None:
        """Return the real cells' mean capture, if it is known before the fit."""
        if self.molecules_per_cell is not None:
            seen, present, name = statistics.totals[real_cells].mean(), self.molecules_per_cell, "molecules_per_cell"
        elif self.spike_ins is not None:
            seen, present, name = statistics.spike_totals[real_cells].mean(), np.nansum(self.spike_ins), "spike_ins"
        else:
            return self.mean_capture
        if not 0 < seen <= present:
            raise ValueError(
                f"`{name}` states {present:,.6g} molecules in a cell, but the mean cell shows {seen:,.6g} of them. "
                "Capture must be above 0 and at most 1: check the units."
            )
        return float(seen / present)


def assumed_mean(relative_capture: np.ndarray) -> float:
    """Return the default mean capture, lowered if the deepest cell needs it."""
    return float(min(ASSUMED_MEAN_CAPTURE, _ASSUMED_DEEPEST / relative_capture.max()))
