"""The experiments with networks, which take longer: `python -m experiments.deep [--quick]`."""
