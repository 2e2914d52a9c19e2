"""From bytes to knowledge: which records of which files are valid. It never loads libfuse."""
