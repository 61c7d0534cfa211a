"""transformers' models for the commands: loading them, and exporting each kind."""
