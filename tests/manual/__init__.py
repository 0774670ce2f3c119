"""What test_manual.py needs: a reader of Markdown, and the files that the guides name."""
