"""Mindling trains a small GPT from a jsonl file to a chat model."""

__version__ = "0.1.0"
