"""The public Python API, which the package `tfrecordfs` hands out. docs/api.md describes it."""
