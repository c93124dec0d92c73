"""The scale of capture, which counts alone do not determine."""

from dataclasses import dataclass

import numpy as np

from .._base._checks import positive
from ._spike_ins import SpikeIns, checked_capture

_ASSUMED_MEAN = 0.1  # leaves room for the cells that have ten times the mean depth
_ASSUMED_DEEPEST = 0.95  # leaves room below 1 for the posterior


@dataclass(frozen=True)
class Scale:
    """What the user knows of the scale: at most one of these."""

    mean_capture: float | None = None
    molecules_per_cell: float | None = None
    spike_ins: np.ndarray | None = None  # input molecules per cell; NaN for ordinary genes
    capture_prior: tuple[float, float] | None = None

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
        """Where the scale comes from, as `uns` reports it."""
        if self.spike_ins is not None:
            return "spike-ins"
        if self.mean_capture or self.molecules_per_cell or self.capture_prior:
            return "given"
        return "assumed"

    def known_mean(self, spikes: SpikeIns | None, totals: np.ndarray, above_floor: np.ndarray) -> float | None:
        """Return the mean capture of the cells above the floor, if it is known before the fit."""
        if self.molecules_per_cell is not None:
            return checked_capture(totals[above_floor].mean(), self.molecules_per_cell, "molecules_per_cell")
        if spikes is not None:
            return spikes.mean_capture(above_floor)
        return self.mean_capture

    def assumed_mean(self, relative_capture: np.ndarray) -> float:
        """Return the default mean capture, lowered if the deepest cell needs it."""
        return float(min(_ASSUMED_MEAN, _ASSUMED_DEEPEST / relative_capture.max()))
