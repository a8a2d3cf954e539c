"""An app's way from values to stored bytes and back."""

from typing import Any

import msgspec

from surefoot.core import codec, shapes


class Values:
    def encode(self, value: object, what: str, limit: int, *, canonical: bool = False, rules: int = 2) -> bytes:
        """The stored form, or with `canonical` the form that a run under `rules` takes a fingerprint of."""
        return codec.encode(value, what, limit, canonical=canonical)

    def decode(self, raw: bytes | msgspec.Raw, annotation: Any) -> Any:
        """Raises `Invalid`, naming the type and the field."""
        return shapes.revive(raw, annotation)
