"""Scripts that reproduce published figures. Each defines `run_experiment` and runs as a module."""
