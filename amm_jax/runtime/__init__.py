"""Devices, hosts, run folders and checkpoints. No other package knows of devices or hosts."""
