"""The source: its tree, its listing, and reading its files when reads may fail."""
