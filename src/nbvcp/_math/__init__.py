"""Mathematics that knows of no counts, model or AnnData: distributions, interpolation and principal components."""
