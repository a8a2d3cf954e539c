"""Numbers as people write them: grouped, with a decimal point or comma, a currency, or an accountant's minus."""

import contextlib
import ipaddress
import re

DECIMAL_MARKS = {"point": ".", "comma": ","}
_PLAIN = re.compile(r"-?(0|[1-9][0-9]*)")
_CURRENCY = re.compile(r"\s?([$€£¥₹])\s?")
_NEGATIVE = re.compile(r"[-−](.+)|\((.+)\)|(.+)-")
_PHONE = re.compile(r"\+[0-9][0-9 ]{6,}")
_LONGEST = 100


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    # Groups of two are India's. A leading zero marks a code, such as 007.
    grouped = rf"(?!0)\d{{1,3}}(?P<gap>[{other}'’ \xa0\u202f])(\d{{2,3}}(?P=gap))*\d{{3}}"
    return re.compile(rf"(?P<whole>{grouped}|0|(?!0)\d+|(?=[{mark}]))([{mark}](?P<fraction>\d+))?")


_PATTERNS = {"point": _pattern(".．", ","), "comma": _pattern(",", ".")}
_SCIENTIFIC = re.compile(r"-?[0-9](?:([.,])[0-9]+)?[eE]([+-][0-9]{1,3})")


def readings(cell: str) -> dict[str, int | float]:
    """The cell's value under each decimal mark that fits it: `1,250` has two readings, `2,5` one, and `007` none."""
    if len(cell) >= _LONGEST or _is_code(cell):
        return {}
    if _PLAIN.fullmatch(cell):
        return dict.fromkeys(DECIMAL_MARKS, int(cell))
    if scientific := _SCIENTIFIC.fullmatch(cell):
        if int(scientific[2]) > 10:
            raise ValueError("may be a long number that a spreadsheet has rounded. Write all its digits")
        value = float(cell.replace(",", "."))
        return {name: value for name, mark in DECIMAL_MARKS.items() if scientific[1] in (None, mark)}
    bare = _CURRENCY.sub("", cell, count=1)
    negative = _NEGATIVE.fullmatch(bare)
    sign, digits = ("-", "".join(negative.groups(""))) if negative else ("", bare.removeprefix("+"))
    found: dict[str, int | float] = {}
    for name, pattern in _PATTERNS.items():
        if number := pattern.fullmatch(digits):
            whole = sign + re.sub(r"\D", "", number["whole"])
            with contextlib.suppress(ValueError):  # a decimal mark alone
                found[name] = float(f"{whole}.{number['fraction']}") if number["fraction"] else int(whole)
    return found


def currency_of(cell: str) -> str | None:
    symbol = _CURRENCY.search(cell)
    return symbol[1] if symbol else None


def _is_code(cell: str) -> bool:
    if cell.count(".") == 3:
        with contextlib.suppress(ValueError):
            ipaddress.IPv4Address(cell)
            return True
    return bool(_PHONE.fullmatch(cell))
