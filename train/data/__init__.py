"""The data path: files, to rows, to examples, to length-grouped batches."""
