"""From bytes to knowledge: which records of which files are valid. Knows nothing of FUSE."""
