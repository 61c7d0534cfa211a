"""Quantisation through transformers: `from_pretrained` and `save_pretrained`."""
