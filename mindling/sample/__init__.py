"""The built-in sample. All of it is generated from the templates in this folder, and is the same every time."""

from mindling.sample.rows import sample_rows

__all__ = ["sample_rows"]
