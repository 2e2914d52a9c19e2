"""The options, each declared once, and the commands that take them."""
