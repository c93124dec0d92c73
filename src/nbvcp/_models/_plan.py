"""The arguments that choose a model, and which of them go together."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from .._base._checks import whole
from .._base._options import Priors, SVIOptions

# Time and memory grow with both, and the factors' with the square, so a slip of the finger is refused.
MAX_COMPONENTS = 100
MAX_FACTORS = 100


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which model to fit, and how."""

    variable_capture: bool = True
    shared_p: bool = True
    zero_inflated: bool = False
    groupby: str | None = None
    n_components: int | None = None
    n_factors: int | None = None
    batch_key: str | list[str] | None = None
    priors: Priors = field(default_factory=Priors)
    svi: SVIOptions = field(default_factory=SVIOptions)

    @classmethod
    def of(cls, **arguments: Any) -> Plan:
        """Take a user's arguments, in which `None` asks for the default."""
        return cls(**{name: value for name, value in arguments.items() if value is not None})

    def __post_init__(self) -> None:
        if isinstance(self.batch_key, list | tuple | pd.Index | np.ndarray):
            columns = np.asarray(self.batch_key, dtype=object)
            object.__setattr__(self, "batch_key", list(dict.fromkeys(columns)))
        self._check_each_argument()
        self._check_choice_of_model()
        self._check_options_apply()

    def _check_each_argument(self) -> None:
        for name in ("variable_capture", "shared_p", "zero_inflated"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"`{name}` must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.priors, Priors) or not isinstance(self.svi, SVIOptions):
            raise TypeError("`priors` must be an `nv.Priors` object, and `svi` an `nv.SVIOptions` object.")
        if isinstance(self.batch_key, list) and not self.batch_key:
            raise ValueError("`batch_key` must name at least one column of `obs`.")
        if self.n_components is not None:
            whole(self.n_components, "n_components", most=MAX_COMPONENTS)
        if self.n_factors is not None:
            whole(self.n_factors, "n_factors", most=MAX_FACTORS)

    def _check_choice_of_model(self) -> None:
        another_model = self.genewise or not self.variable_capture or self.groupby or self.n_components
        options_of_svi = self.priors != Priors() or self.svi.textbook or self.svi.start == "prior"
        if self.n_factors is not None and (another_model or options_of_svi):
            raise ValueError(
                "`n_factors` cannot be combined with another model's arguments, `priors` or the textbook route."
            )
        if self.n_factors is None and self.batch_key is not None:
            raise ValueError("`batch_key` needs `n_factors`: batches are left out of the embedding, not the layers.")
        if self.groupby is not None and self.n_components is not None:
            raise ValueError("Groups are either known (`groupby`) or latent (`n_components`): pass one of the two.")
        if self.genewise and (self.groupby is not None or self.n_components):
            raise ValueError(
                "`groupby` and `n_components` cannot be combined with `shared_p=False` or `zero_inflated=True`. "
                "Fit each group on its own, with one `reference_depth`, to give it its own `p` or gates."
            )

    def _check_options_apply(self) -> None:
        if self.priors.capture and not self.variable_capture:
            raise ValueError("A prior on capture needs `variable_capture=True`.")
        if self.priors.p != Priors().p and not self.shared_p:
            raise ValueError(
                "A prior on `p` needs `shared_p=True`; the genes' own `p` are pooled under a fitted prior."
            )
        if self.priors.gate != Priors().gate and not self.zero_inflated:
            raise ValueError("A prior on the gates needs `zero_inflated=True`.")
        if self.genewise and (self.svi.batch_size or self.svi.start == "prior"):
            raise ValueError('Mini-batches and `start="prior"` need `shared_p=True` and `zero_inflated=False`.')

    @property
    def genewise(self) -> bool:
        """Whether genes have parameters besides `r`, so that a cell's total is no longer sufficient."""
        return self.zero_inflated or not self.shared_p

    @property
    def label_columns(self) -> list[str]:
        """The columns of `obs` that the model reads."""
        named = self.batch_key if self.groupby is None else self.groupby
        if named is None:
            return []
        return named if isinstance(named, list) else [named]

    def as_params(self) -> dict[str, Any]:
        """Return the plan in a form that can be saved. Of an optimiser, that is only its name."""
        priors = {name: None if pair is None else np.array(pair) for name, pair in vars(self.priors).items()}
        optimizer = None if self.svi.optimizer is None else type(self.svi.optimizer).__name__
        svi = vars(self.svi) | {"optimizer": optimizer}
        return vars(self) | {"priors": priors, "svi": svi}

    @classmethod
    def from_params(cls, params: dict[str, Any]) -> Plan:
        """Recover the choice of model from a stored fit, without its options."""
        choices = cls.__dataclass_fields__.keys() - {"priors", "svi"}
        # Files turn lists into arrays, and Python's numbers into NumPy's.
        return cls(**{name: np.asarray(params[name]).tolist() for name in choices if name in params})
