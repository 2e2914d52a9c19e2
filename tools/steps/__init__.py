"""The steps that the commands and the API share: indexing, serving and exporting a source."""
