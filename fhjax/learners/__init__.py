"""Learners. Each is a choice of heads, target, credit rule and representation."""
