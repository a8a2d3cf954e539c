"""A run's labels and priority: their bounds, and the form in which its listing keeps the labels."""

from collections.abc import Mapping

import msgspec

from surefoot.core.errors import Invalid
from surefoot.core.limits import check_id, shorten

MOST_LABELS = 16
LONGEST_KEY = 64
LONGEST_VALUE = 256
HIGHEST_PRIORITY = 100

Labels = tuple[tuple[str, str], ...]  # sorted


def check(labels: object, outer: Labels | Mapping[str, str] = ()) -> Labels:
    """The labels, added to the outer ones."""
    if labels is not None and not isinstance(labels, Mapping):
        raise Invalid(f"labels= takes a dict of strings, such as {{'team': 'ops'}}, but it is {shorten(repr(labels))}.")
    merged = dict(outer) | dict(labels or {})
    if len(merged) > MOST_LABELS:
        raise Invalid(f"A run can have {MOST_LABELS} labels, inherited ones included, but there are {len(merged):,}.")
    return tuple(sorted(_pair(key, value) for key, value in merged.items()))


def _pair(key: object, value: object) -> tuple[str, str]:
    name = check_id(key, "key of a label", LONGEST_KEY)
    if "=" in name:
        raise Invalid(f"The key of the label {name!r} holds '=', which --label could not tell from its end. Remove it.")
    return name, check_id(value, f"value of the label {name!r}", LONGEST_VALUE)


def parse(texts: list[str]) -> Labels:
    """From the `KEY=VALUE` form of the command and the desk."""
    labels: dict[str, str] = {}
    for text in texts:
        key, mark, value = text.partition("=")
        if not mark:
            raise Invalid(f"A label is given as KEY=VALUE, but {shorten(text)!r} has no '='.")
        if labels.setdefault(key, value) != value:
            raise Invalid(f"The label {shorten(key)!r} is given twice, and a run has one value for it.")
    return check(labels)


def check_priority(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or abs(value) > HIGHEST_PRIORITY:
        bounds = f"from {-HIGHEST_PRIORITY} to {HIGHEST_PRIORITY}"
        raise Invalid(f"priority must be a whole number {bounds}, but it is {shorten(repr(value))}.")
    return int(value)


def as_words(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items())


def as_text(labels: Mapping[str, str]) -> str:
    return msgspec.json.encode(labels, order="sorted").decode() if labels else ""


def from_text(text: str) -> dict[str, str]:
    try:
        return msgspec.json.decode(text, type=dict[str, str]) if text else {}
    except msgspec.DecodeError:  # `verify` reports a listing that was tampered with
        return {}
