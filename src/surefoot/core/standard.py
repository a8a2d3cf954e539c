"""The standard library's classes that can be stored. They are known by name, since some modules are slow to import."""

import functools
import importlib

_CLASSES = {
    "builtins": ("tuple", "set", "frozenset", "bytearray", "memoryview"),
    "collections": ("deque", "OrderedDict", "Counter", "defaultdict"),
    "datetime": ("date", "datetime", "time", "timedelta"),
    "decimal": ("Decimal",),
    "ipaddress": ("IPv4Address", "IPv4Network", "IPv4Interface", "IPv6Address", "IPv6Network", "IPv6Interface"),
    "pathlib": ("PurePosixPath", "PureWindowsPath", "PosixPath", "WindowsPath"),
    "uuid": ("UUID",),
}
_MODULES = {name: module for module, names in _CLASSES.items() for name in names}


@functools.lru_cache(maxsize=1024)
def named(name: str) -> type | None:
    return getattr(importlib.import_module(_MODULES[name]), name) if name in _MODULES else None


def is_path(kind: type) -> bool:
    return _derives_from(kind, "pathlib", ("PurePath",))


def is_ip_address(kind: type) -> bool:
    """Or a network."""
    return _derives_from(kind, "ipaddress", _CLASSES["ipaddress"])


@functools.lru_cache(maxsize=1024)
def _derives_from(kind: type, package: str, names: tuple[str, ...]) -> bool:
    return any(base.__name__ in names and str(base.__module__).partition(".")[0] == package for base in kind.__mro__)
