"""--check-schema: learns what the records of a set agree on, and finds those that differ.

A *fact* is one thing that is true of a record, such as "label has 1 value". A shard's *census*
counts the records of which each fact is true, and is stored with its result. The *rules* of a set
are the facts that hold for 95% of its records, going by the sum of its censuses. So they depend
neither on the order of the work nor on who did it, and a new shard needs no other to be read.

The first reading of a shard takes its census. It is read again only if the census leaves open
whether all its records keep the rules.

Two things look like a fault and are none. A few images of a detection dataset may have more objects
than the rest, or none. And a number in a name may tell two sets apart, as in `seq128` and `seq512`.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, get_args

from tfrecordfs.index.base.errors import Malformed
from tfrecordfs.index.base.paths import split
from tfrecordfs.index.base.text import count, quote, shorten, some_names
from tfrecordfs.index.judge.sets import parted_by_name, set_of, sets_by_number, shape_of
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
_LEAST_TELLING = 8  # records; fewer may agree with each other by chance
_FEW = 8  # objects in an image. Longer lists that agree are padded to their length.
_OF_OBJECTS = re.compile(r"object|box|[xy]_?(min|max)", re.I)
_OF_THEIR_CLASSES = re.compile(r"label|class|categor", re.I)
_READING = 2  # rises when the same rules come to drop other records


class Fact(NamedTuple):
    key: str
    trait: Trait
    value: int | str


class Disagreement(NamedTuple):
    """Whole shards of one set differ in a trait."""

    key: str
    trait: Trait
    shards: dict[int | str, list[str]]  # by their value, with the commonest first

    @property
    def in_words(self) -> str:
        def side(value: int | str, paths: list[str]) -> str:
            what = (
                f"has {count(value, self.trait[:-1])}" if isinstance(value, int) else f"is {value}"
            )
            return f"{what} in {some_names(paths)}"

        sides = [side(*each) for each in self.shards.items()]
        return f"{quote(shorten(self.key, 100))} {', but '.join(sides[:3])}"


class Schema(NamedTuple):
    records: int  # that it was learned from
    rules: list[Fact]
    paths: list[str]
    disagreements: list[Disagreement]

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

    def open_rules(self, rules: Sequence[Fact]) -> str:
        """The rules that some record may break, as `CheckResult.enforced` has them."""
        doubted = [
            r for r in rules if self.facts.get(r, 0) < _concerned(r, self.facts, self.records)
        ]
        # Whether one list may differ depends on the rules of the others.
        lists = [rule for rule in rules if rule.trait == "values" and rule not in doubted]
        return json.dumps([_READING, doubted, lists], separators=(",", ":")) if doubted else ""


@lru_cache(1024)
def _own_rules(census: str) -> dict[tuple[str, Trait], int | str]:
    """What a shard's records agree on among themselves."""
    records, facts = _Census.of(CheckResult("", "", census=census))
    rules = _rules(Counter(facts), records) if records >= _LEAST_TELLING else ()
    return {(key, trait): value for key, trait, value in rules}


def learn(results: Iterable[CheckResult]) -> dict[str, Schema]:
    """The schema of each set, by its name. Results that have no census add nothing."""
    sets = defaultdict[str, list[CheckResult]](list)
    for result in sorted(each for each in results if each.census):
        sets[set_of(result.path)].append(result)
    parts = (part for name, members in sets.items() for part in _apart(name, members).items())
    return _without_varying_lists(dict(parts))


def _schema_of(members: list[CheckResult]) -> Schema:
    records, facts = 0, Counter[Fact]()
    values = defaultdict[tuple[str, Trait], dict[int | str, list[str]]](dict)
    for result in members:
        census = _Census.of(result)
        records += census.records
        facts.update(census.facts)
        for trait, value in _own_rules(result.census).items() if members[1:] else ():
            values[trait].setdefault(value, []).append(result.path)
    disagreements = [
        Disagreement(*trait, dict(sorted(shards.items(), key=lambda each: -len(each[1]))))
        for trait, shards in values.items()
        if len(shards) > 1
    ]
    return Schema(records, _rules(facts, records), [each.path for each in members], disagreements)


def _apart(name: str, members: list[CheckResult]) -> dict[str, Schema]:
    """A number parts a set if it does not count its shards, and if their records bear that out."""
    whole, results = _schema_of(members), {each.path: each for each in members}
    for paths in parted_by_name(whole.paths) if whole.disagreements else ():
        parts = {part: _schema_of([results[path] for path in own]) for part, own in paths.items()}
        if _disagreeing(parts.values()) < _disagreeing([whole]):
            return parts
    return {name: whole}


def _disagreeing(schemas: Iterable[Schema]) -> set[tuple[str, Trait]]:
    return {each[:2] for schema in schemas for each in schema.disagreements}


def _without_varying_lists(schemas: dict[str, Schema]) -> dict[str, Schema]:
    """A list that varies in a set is read as such in the sets beside it, or named like it."""

    def neighbourhoods(name: str) -> set[tuple[str, str]]:
        return {("folder", split(name)[0]), ("shape", shape_of(name))}

    varying = {
        (place, key)
        for name, schema in schemas.items()
        for key, traits in schema.features().items()
        if "values" not in traits and traits.get("kind") and schema.records >= _LEAST_TELLING
        for place in neighbourhoods(name)
    }

    def holds(name: str, rule: Fact) -> bool:
        near = neighbourhoods(name) if varying and rule.trait == "values" else ()
        return not any((place, rule.key) in varying for place in near)

    return {
        name: schema._replace(rules=[rule for rule in schema.rules if holds(name, rule)])
        for name, schema in schemas.items()
    }


def rules_for(path: str, schemas: Mapping[str, Schema]) -> list[Fact]:
    names = (set_of(path), *(name for _, name in sets_by_number(path))) if schemas else ()
    return next((schemas[name].rules for name in names if name in schemas), [])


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
    broken = [
        (rule, found)
        for rule in rules
        if (found := shape.get(rule[:2], None if rule.trait == "kind" else rule.value))
        != rule.value
    ]
    of_objects, told = _other_objects(shape, rules) if broken else (), None
    for (key, trait, usual), found in broken:
        if key != told and not (key in of_objects and trait in ("kind", "values")):
            told = key
            yield f"{shorten(key, 100)} {_difference(trait, found, usual)}"


def _other_objects(shape: Shape, rules: Sequence[Fact]) -> list[str]:
    """The keys of short lists that all differ by one factor, as those of an image's objects do.

    Lists that are named for objects may also differ alone, or be left out when they are empty.
    """
    factors: dict[str, tuple[Fraction, int]] = {}
    absent = {key for key, _, _ in rules if (key, "kind") not in shape}
    empty = set(filter(_OF_OBJECTS.search, absent))
    empty.update(filter(_OF_THEIR_CLASSES.search, absent if empty else ()))
    for key, trait, usual in rules:
        found = 0 if key in empty else shape.get((key, trait))
        if trait == "values" and isinstance(found, int) and found != usual:
            factors[key] = Fraction(found, int(usual)), int(usual)
    named = [rule.key for rule in rules if rule.trait == "values" and _OF_OBJECTS.search(rule.key)]
    are_together = len({factor for factor, _ in factors.values()}) == 1 and bool(shape)
    if not are_together or min(usual for _, usual in factors.values()) > _FEW:
        return []
    return [*factors] if len(factors) > 1 or named == [*factors] else []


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
