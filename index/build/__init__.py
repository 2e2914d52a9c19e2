"""Scanning many files in parallel: the jobs, their schedule and where they run."""
