"""Text to ids and back: the byte-level BPE tokenizer and the chat format."""
