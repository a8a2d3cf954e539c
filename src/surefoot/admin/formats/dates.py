"""Times as people and programs write them. python-dateutil reads them; this keeps it from guessing."""

import contextlib
import functools
import re
from datetime import MAXYEAR, MINYEAR, UTC, date, datetime, timedelta, timezone
from typing import Any

from surefoot.core.errors import Invalid
from surefoot.core.limits import shorten

ORDERS = ("dmy", "mdy", "ymd")
_ALL_NUMBERS = re.compile(r"(?<![\d.:/-])(\d\d?)(\. ?|[/ -])(\d\d?)\2(\d\d|\d{4})(?![\d:])")
_UNIX = re.compile(r"([0-9]{9,10})\.[0-9]+|[0-9]{9}|([0-9]{10})([0-9]{3}){0,3}")
# Hours from UTC. Names with several meanings, such as CST, IST and BST, are left out.
_ZONES = {"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_ZONES |= {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}


def readings(text: str) -> dict[str, str]:
    """For a date such as 01/02/2030: the text with that date in ISO form, under each order that makes it a real day."""
    numbers = _ALL_NUMBERS.search(text)
    if numbers is None:
        return {}
    found, calendar = {}, _calendar()
    for order in ORDERS:
        part = dict(zip(order, numbers.group(1, 3, 4), strict=True))
        if len(part["y"]) > 1 and len(part["d"]) < 4:
            year = calendar.convertyear(int(part["y"]), len(part["y"]) == 4)
            with contextlib.suppress(ValueError):
                day = date(year, int(part["m"]), int(part["d"]))
                found[order] = f"{text[: numbers.start()]}{day}{text[numbers.end() :]}"
    return found


@functools.cache
def _calendar() -> Any:
    from dateutil.parser import parserinfo

    return parserinfo()


def instant(value: object) -> float:
    """Seconds since the epoch. A time that names no zone is in UTC."""
    text = str(value).strip()
    if unix := _UNIX.fullmatch(text):
        return int(text) / int(10 ** (len(text) - 10)) if unix[2] else float(text)
    if re.fullmatch(r"[0-9]{5}([.,][0-9]+)?", text):  # spreadsheets count from 1900 or from 1904
        raise Invalid(f"The time {value!r} may be a spreadsheet's count of days. Format the column as dates.")
    try:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            moment = _parse(text)
        if moment.year not in (MINYEAR, MAXYEAR):  # these also leave the calendar in some time zones
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, ArithmeticError):
        raise Invalid(
            f"The time {shorten(repr(value), 60)} is unclear. Give its day, month and year, and any zone as an offset, "
            "like 2030-01-31T09:00:00+01:00; or give Unix seconds."
        ) from None
    raise Invalid(f"The time {value!r} is how some programs write no time at all. Leave it empty.")


def _parse(text: str) -> datetime:
    """dateutil fills in what is missing and picks an order. A text is clear if other such choices change nothing."""
    from dateutil.parser import parse

    if len(text) > 100 or (text.isdigit() and len(text) != 14):
        raise ValueError(text)
    # It would take GMT+1 for an hour behind, as POSIX does. JavaScript and Go name the zone after its offset.
    text = re.sub(r"(?:UTC|GMT)(?=[+-]\d)|(?<=[+-]\d{4}) (\([A-Za-z ]+\)|[A-Z]{3,5})$", "", text)
    may_swap = not re.search(r"\d{4}(\W ?\d\d?){2}(?![\d:])|\d{8}", text)  # nobody writes year, day, month
    one = parse(text, default=datetime(2000, 1, 1), tzinfos=_zone)
    if one != parse(text, default=datetime(2004, 3, 2), tzinfos=_zone, dayfirst=may_swap):
        raise ValueError(text)
    return one


def _zone(name: str | None, offset: int | None) -> timezone:
    if offset is None and name and name not in _ZONES:
        raise ValueError(name)
    return timezone(timedelta(hours=_ZONES.get(name or "", 0)) if offset is None else timedelta(seconds=offset))
