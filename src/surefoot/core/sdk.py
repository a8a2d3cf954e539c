"""The response models and request types of generated API clients, such as anthropic's and openai's.

Such a client does not validate a reply, since its server may be newer than it is. So its models are rebuilt by its own
lenient constructor. A client is known by that constructor, and a class is its own only if its package defines it.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, get_args


def _client_of(kind: Any) -> Any:
    models = sys.modules.get(str(getattr(kind, "__module__", "")).partition(".")[0] + "._models")
    return models if hasattr(models, "construct_type") else None


def is_model(kind: Any) -> bool:
    client = _client_of(kind) if isinstance(kind, type) else None
    return client is not None and issubclass(kind, client.BaseModel)


def is_request_type(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, dict) and _client_of(kind) is not None


def find_model(name: str, beside: Any) -> Any:
    """The model of that full name, if it is loaded and belongs to the same client as the class `beside`."""
    module, _, bare = name.rpartition(".")
    found = vars(sys.modules[module]).get(bare) if module in sys.modules else None
    return found if is_model(found) and _client_of(found) is _client_of(beside) else None


def received(model: Any) -> dict[str, Any]:
    """What the server sent, under the server's names."""
    held, given = vars(model), model.model_fields_set
    fields = {field.alias or name: held[name] for name, field in type(model).model_fields.items() if name in given}
    return (model.model_extra or {}) | fields


def resembles(kind: Any, plain: Any) -> bool:
    """Whether data with no class noted could be such a model, of this version of the client or another."""
    required = [name for name, field in kind.model_fields.items() if field.is_required()]
    return isinstance(plain, dict) and 2 * sum(name in plain for name in required) >= len(required)


def construct(annotation: Any, plain: Any) -> Any:
    """`annotation` is one of the client's models, or a union of them."""
    kinds = list(_models_in([annotation]))
    return _client_of(kinds[0]).construct_type(value=_with_server_names(plain, kinds), type_=annotation)


def _with_server_names(plain: Any, kinds: list[Any]) -> Any:
    """Fields are stored under their Python names, such as `schema_`. `kinds` are the models that `plain` may be."""
    if not kinds or not isinstance(plain, list | dict):
        return plain
    if isinstance(plain, list):
        return [_with_server_names(item, kinds) for item in plain]
    renamed = {}
    for name, item in plain.items():
        fields = [field for kind in kinds if (field := kind.model_fields.get(name))]
        if isinstance(item, list | dict):
            # With no such field, `plain` may be a mapping whose values are the models.
            item = _with_server_names(item, list(_models_in(each.annotation for each in fields)) if fields else kinds)
        renamed[next((field.alias for field in fields if field.alias), name)] = item
    return renamed


def _models_in(annotations: Iterable[Any]) -> Iterator[Any]:
    for annotation in annotations:
        if is_model(annotation):
            yield annotation
        elif type(annotation).__name__ == "TypeAliasType":
            yield from _models_in([annotation.__value__])
        else:
            yield from _models_in(get_args(annotation))
