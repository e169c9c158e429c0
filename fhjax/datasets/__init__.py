"""Recorded experience as transitions. `fhjax.logs` exports the public names."""
