"""Support that knows no reinforcement learning: checks, pytrees, random bits and XLA tuning."""
