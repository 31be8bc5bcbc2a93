"""Forgers: invisible perturbations that make non-members pass for members."""
