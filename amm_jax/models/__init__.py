"""Classifiers as pure functions, and the weights that users bring."""
