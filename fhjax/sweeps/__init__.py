"""Run a grid of settings as one compiled program, and save and load the labelled result."""
