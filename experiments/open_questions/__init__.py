"""One experiment for each open question of De Asis (2019)."""
