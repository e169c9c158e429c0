"""Representations. Weights are [S or m, A, K], so that a step works on contiguous rows of heads."""
