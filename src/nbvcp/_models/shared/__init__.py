"""The models with one `p` and no gates, in which a cell's total is all that its capture depends on.

`_inference.py` runs a fit. It goes from `_estimate.py` and `_start.py`, through SVI on `_program.py`, to the records in
`_model.py`, whose cells `_totals.py` places. A mixture begins in `_search.py`, and alternates with `_memberships.py`.
"""

from ._model import Groups, Mixture, SharedP
