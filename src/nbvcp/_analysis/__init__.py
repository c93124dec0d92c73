"""What is computed from counts, depths and a fit: layers, goodness of fit, comparisons and tests."""
