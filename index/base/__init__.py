"""What every other package uses: errors, text, paths, tables, helper processes and the host."""
