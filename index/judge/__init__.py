"""Decides once what each file is, what is wrong with it, and whether a source may be served.

`roles` gives each file its role, and `verdicts` adds its set and its findings. Every command reads
those, and has no rule of its own. A name bears on a file's role only in this folder.
"""
