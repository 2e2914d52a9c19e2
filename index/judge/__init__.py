"""Decides once what each file is, what is wrong with it, and whether a source may be served."""
