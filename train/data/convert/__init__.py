"""From any input to plain rows: UTF-8, with a JSON value on each line. Start at `main.py`."""
