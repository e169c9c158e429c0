"""Execution of many runs: the executors, their scheduler, and devices and processes."""
