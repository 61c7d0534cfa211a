"""Bases for tests, over those of `torch.testing._internal`."""
