"""The jobs: audit, score, forge, verify and sweep."""
