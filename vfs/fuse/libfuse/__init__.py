"""Everything that reaches into libfuse, through fusepy (libfuse 2) or mfusepy (libfuse 2 and 3)."""
