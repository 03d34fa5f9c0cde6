"""PDF, Word, EPUB, HTML, slides, RTF and mail as Markdown. Start at `main.py`."""
