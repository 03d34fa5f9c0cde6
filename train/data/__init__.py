"""The data path: `files/` finds the input and has `convert/` make plain rows of it, then `rows/`, then `batching/`."""
