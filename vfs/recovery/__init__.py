"""What happens when a read fails its check: one chain of steps."""
