"""The marker test: which comparisons to make, one pass of sums, and a test with cells or samples as replicates."""

from ._comparisons import Genes, Outcome, compare_groups
from ._design import Comparison, Design
from ._offset import LEAST_GENES
