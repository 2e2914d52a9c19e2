"""Decides once what each file is, what is wrong with it, and whether a source may be served.

`roles` gives each file its role, and `verdicts` adds its set and its findings. Every command reads
those, and has no rule of its own. All tests of a file's name are in `names` and `sets`.
"""
