"""DP-SGD, canaries and the bound on the privacy ε."""
