"""Fixed-horizon, gradient and emphatic TD on the standard off-policy prediction tasks."""
