"""The demo behind `make run`: `python -m torch_cairn.demo`. It is not part of the API."""
