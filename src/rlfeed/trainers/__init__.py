"""Plugins for RLlib, PyTorch and Lightning. Each needs the extra of its name."""
