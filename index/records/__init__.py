"""The record format, and the scanner that finds valid records in any stream of bytes."""
