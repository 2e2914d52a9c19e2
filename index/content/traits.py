"""What --check-schema compares of the features of two records."""

from typing import Literal

# Of the traits in which a feature differs, only the first is reported: the rest follow from it.
# "typed" is never a rule. It only counts the features that have a type.
Trait = Literal["kind", "typed", "type", "steps", "values", "format", "bytes"]
# By a feature's key and a trait. It is None where the feature's own values differ in that trait.
Shape = dict[tuple[str, Trait], int | str | None]

TEXT = "text"  # the format of short strings, such as names
