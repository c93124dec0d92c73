"""The marker test: which comparisons to make, one pass of sums, and a test with cells or samples as replicates.

A comparison has two *sides*, the group and the reference, among the cells of one *stratum* (a value of `within`).
A *unit* holds the cells that share a stratum, a group and a sample. A *pseudobulk* is a sample's sum on one side.
"""

from ._comparisons import MarkerTest
from ._design import Comparison, Covariate, Design
from ._offset import LEAST_GENES
from ._outcome import Absence, Genes, Outcome
from ._replicates import Replicates
