"""From statistics to a posterior. Nothing here knows of AnnData, and JAX is imported only to fit."""
