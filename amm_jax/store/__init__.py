"""Run folders: results, and artifacts keyed by all that produced them."""
