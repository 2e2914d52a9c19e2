"""What people see in a terminal: the report as text, and progress."""
