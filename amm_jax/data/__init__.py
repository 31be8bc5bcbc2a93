"""Labelled images from every source, and their division into members and the rest."""
