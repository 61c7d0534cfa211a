"""Loads GGUF files to npu with their weights still quantised. `loading` is the way in."""
