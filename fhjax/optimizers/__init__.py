"""How a TD error becomes a change of weights."""
