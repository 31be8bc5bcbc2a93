"""Detectors of forgeries, and membership scores that resist them."""
