"""One run: act, step, update, reset, record."""
