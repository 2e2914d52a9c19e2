"""What a file is, going by its name and its first bytes, and which set it belongs to."""
