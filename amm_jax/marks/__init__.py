"""Marks in images that are yet to be published, and the test that finds them."""
