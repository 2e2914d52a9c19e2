"""--check-schema: learns what the records of a set agree on, and finds those that differ.

A *fact* is one thing that is true of a record, such as "label has 1 value". A shard's *census*
counts the records of which each fact is true, and is stored with its result. The *rules* of a set
are the facts that hold for 95% of its records, going by the sum of its censuses. So they depend
neither on the order of the work nor on who did it, and a new shard needs no other to be read.

The first reading of a shard takes its census. It is read again only if the census leaves open
whether all its records keep the rules.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

from tfrecordfs.index.base.errors import Malformed
from tfrecordfs.index.base.text import count, shorten
from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.index.records.segments import Reason
from tfrecordfs.index.storage.rows import CheckResult

from .checks import Fault
from .traits import TEXT, Shape, Trait

AGREEMENT = 95  # percent
_ORDER = get_args(Trait)

# A census leaves out the facts of less than an eighth of its shard, so it stays small. That can
# only make a fact seem rarer than it is, by at most 0.7% of a set in which it reaches 95%.
_RARE = 8
_MOST_COUNTED = 200_000


class Fact(NamedTuple):
    key: str
    trait: Trait
    value: int | str


class Schema(NamedTuple):
    records: int  # that it was learned from
    rules: list[Fact]

    def features(self) -> dict[str, dict[Trait, int | str]]:
        """The rules, by the key of their feature."""
        found = defaultdict[str, dict[Trait, int | str]](dict)
        for key, trait, value in self.rules:
            found[key][trait] = value
        return found


class _Census(NamedTuple):
    records: int
    facts: dict[Fact, int]

    @classmethod
    def of(cls, result: CheckResult) -> "_Census":
        try:
            records, facts = json.loads(result.census)
            return cls(records, {Fact(*fact): number for *fact, number in facts})
        except (ValueError, TypeError):
            raise Malformed("a census can't be read") from None

    def open_rules(self, rules: Iterable[Fact]) -> str:
        """The rules that some record may break, as `CheckResult.enforced` has them."""
        doubted = [
            r for r in rules if self.facts.get(r, 0) < _concerned(r, self.facts, self.records)
        ]
        return json.dumps(doubted, separators=(",", ":")) if doubted else ""


def learn(results: Iterable[CheckResult]) -> dict[str, Schema]:
    """The schema of each set, by `set_of`. Results that have no census add nothing."""
    records: Counter[str] = Counter()
    facts = defaultdict[str, Counter[Fact]](Counter)
    for result in results:
        if result.census:
            census, name = _Census.of(result), set_of(result.path)
            records[name] += census.records
            facts[name].update(census.facts)
    return {name: Schema(records[name], _rules(facts[name], records[name])) for name in facts}


def rules_for(path: str, schemas: Mapping[str, Schema]) -> list[Fact]:
    schema = schemas.get(set_of(path))
    return schema.rules if schema else []


def is_current(result: CheckResult, schemas: Mapping[str, Schema]) -> bool:
    """Whether checking the shard again by these schemas would drop the same records."""
    if not result.census:
        return True
    return result.enforced == _Census.of(result).open_rules(rules_for(result.path, schemas))


def _concerned(fact: Fact, facts: Mapping[Fact, int], records: int) -> int:
    """How many records a fact could be true of. A wrong type is fatal even in an optional key."""
    return facts.get(Fact(fact.key, "typed", 1), records) if fact.trait == "type" else records


def _rules(facts: Counter[Fact], records: int) -> list[Fact]:
    agreed = [
        fact
        for fact, number in facts.items()
        if fact.trait != "typed" and 100 * number >= AGREEMENT * _concerned(fact, facts, records)
    ]
    has_format = {fact.key for fact in agreed if fact.trait == "format"}

    def matters(fact: Fact) -> bool:
        """No parser needs a text or an image file to have one length, or a list to be empty."""
        is_size_of_a_file = fact.trait == "bytes" and fact.key in has_format
        return not is_size_of_a_file and fact.value not in (0, TEXT)

    return sorted(filter(matters, agreed), key=lambda fact: (fact.key, _ORDER.index(fact.trait)))


class SchemaChecker:
    """Takes the census of one shard, and applies the rules that it is given."""

    def __init__(self, rules: Sequence[Fact]) -> None:
        self._rules = rules
        self._records = 0
        self._facts: Counter[tuple[tuple[str, Trait], int | str | None]] = Counter()

    def faults(self, payloads: dict[int, bytes]) -> dict[int, Fault]:
        from .shapes import shape_of  # protobuf is slow to import, and only the helpers need it

        found = {}
        for number, payload in payloads.items():
            shape = shape_of(payload)
            self._facts.update(shape.items())
            if len(self._facts) > _MOST_COUNTED:  # such as the sizes of a million different images
                self._facts = Counter(dict(self._facts.most_common(_MOST_COUNTED // 2)))
            if how := "; ".join(_differences(shape, self._rules)):
                how = shorten(how, 300) if shape else "it is not an Example, or has no features"
                found[number] = Fault(Reason.OFF_SCHEMA, how)
        self._records += len(payloads)
        return found

    def noted_in(self, result: CheckResult) -> CheckResult:
        common = sorted(
            (key, trait, value, number)
            for ((key, trait), value), number in self._facts.items()
            if value is not None and number * _RARE >= self._records
        )
        result = result._replace(census=json.dumps([self._records, common], separators=(",", ":")))
        return result._replace(enforced=_Census.of(result).open_rules(self._rules))


def _differences(shape: Shape, rules: Sequence[Fact]) -> Iterator[str]:
    """One sentence for each feature that breaks a rule. An empty list has no type or format."""
    told = None
    for key, trait, usual in rules:
        found = shape.get((key, trait), None if trait == "kind" else usual)
        if found != usual and key != told:
            told = key
            yield f"{shorten(key, 100)} {_difference(trait, found, usual)}"


def _difference(trait: Trait, found: int | str | None, usual: int | str) -> str:
    if trait == "kind":
        return f"is a {found}, and not a {usual}" if found else "is missing, and the others have it"
    if trait == "type":
        return f"has {found or 'mixed'} values, and the others have {usual}"
    if trait == "format":
        what = f"is {found}" if found not in (None, TEXT) else f"is not {usual}"
        return f"{what}, and the others are {usual}"
    what = count(found, trait[:-1]) if isinstance(found, int) else f"varying numbers of {trait}"
    return f"has {what}, and the others have {usual:,}"
