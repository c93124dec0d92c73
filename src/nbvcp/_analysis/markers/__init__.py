"""The marker test: which comparisons to make, one pass of sums, and a test with cells or samples as replicates."""

from ._comparisons import Absence, Genes, MarkerTest, Outcome
from ._design import Comparison, Covariate, Design
from ._offset import LEAST_GENES
from ._replicates import Replicates
