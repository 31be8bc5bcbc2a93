"""PyTorch baselines for benchmark.py."""
