"""The commands, their terminal output, the Python API and the service files."""
