"""The objects that HTTP clients hang on their exceptions: responses, requests, headers, and Stripe's error object.

A request's headers, body and query are never kept, nor are cookies, since they hold credentials. A stored name only
chooses among the clients listed here, and only if the program has loaded that one.
"""

import io
import sys
from collections.abc import Callable, Mapping
from typing import Any

MAX_BODY_BYTES = 256 * 1024
_HTTPX = ("httpx", "httpx2")
_NO_BODY = "Surefoot did not keep this response's body, which was unread or over 256 KiB. Read it in the step."
# These describe the bytes that were sent, and a kept body is decoded already.
_UNKEPT_HEADERS = ("set-cookie", "content-encoding", "transfer-encoding")


class Headers(dict[str, Any]):
    """In place of a client's own class: names are found in any case."""

    def __missing__(self, name: str) -> Any:
        for key, value in self.items():
            if key.lower() == str(name).lower():
                return value
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return any(key.lower() == str(name).lower() for key in self)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def describe(value: Any) -> list[Any] | None:
    """The client, the kind of part, and its data. None for anything else."""
    for base in type(value).__mro__:
        client, name = base.__module__.partition(".")[0], base.__name__
        if name == "Response" and client in (*_HTTPX, "requests"):
            return [client, "response", _response_data(value, client)]
        if (name == "Request" and client in _HTTPX) or (name, client) == ("PreparedRequest", "requests"):
            return [client, "request", _request_data(value)]
        if (client, name) == ("stripe", "ErrorObject"):
            return [client, "error", value.to_dict()]
        if (client, name) == ("email", "Message"):
            return ["http.client", "headers", _header_pairs(value)]
        if isinstance(value, Mapping) and name in ("Headers", "CaseInsensitiveDict", "CIMultiDict", "CIMultiDictProxy"):
            return [client, "headers", _header_pairs(value)]
    return None


def rebuild(client: str, part: str, data: Any) -> Any:
    """Raises `KeyError` if the client is not loaded."""
    if part == "headers":
        if client in _HTTPX:
            return sys.modules[client].Headers(_encoded(data))
        if client != "http.client":
            return Headers(data)
        message = sys.modules[client].HTTPMessage()
        for name, value in data:
            message[name] = value
        return message
    return _BUILDERS[client, part](sys.modules[client], data)


def _header_pairs(headers: Any) -> list[list[str]]:
    pairs = headers.multi_items() if hasattr(headers, "multi_items") else headers.items()
    return [[str(name), str(value)] for name, value in pairs if str(name).lower() not in _UNKEPT_HEADERS]


def _encoded(pairs: list[list[str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in pairs]


def _request_data(request: Any) -> dict[str, Any]:
    return {"method": request.method, "url": _without_credentials(request.url)}


def _without_credentials(url: object) -> str:
    from urllib.parse import urlsplit

    parts = urlsplit(str(url or ""))
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def _response_data(response: Any, client: str) -> dict[str, Any]:
    held = vars(response)  # the properties would read from the network, or raise
    body, request = held.get("_content"), held.get("_request") or held.get("request")
    data = {"status": response.status_code, "headers": _header_pairs(response.headers)}
    data["request"] = None if request is None else _request_data(request)
    if isinstance(body, bytes) and len(body) <= MAX_BODY_BYTES:
        data["body"] = body.decode("utf-8", "surrogateescape")  # text is smaller than base64, and can be read
    if client == "requests":
        data |= {"reason": response.reason, "encoding": response.encoding}
    return data


def _response_class(client: Any, data: dict[str, Any]) -> Any:
    def refuse(self: object) -> bytes:
        raise LookupError(_NO_BODY)

    return client.Response if "body" in data else type("Response", (client.Response,), {"content": property(refuse)})


def _body(data: dict[str, Any]) -> bytes:
    return str(data.get("body", "")).encode("utf-8", "surrogateescape")


def _httpx_request(httpx: Any, data: dict[str, Any]) -> Any:
    return httpx.Request(data["method"], data["url"])


def _httpx_response(httpx: Any, data: dict[str, Any]) -> Any:
    request = data["request"] and _httpx_request(httpx, data["request"])
    response = _response_class(httpx, data)(
        data["status"], headers=_encoded(data["headers"]), stream=httpx.ByteStream(_body(data)), request=request
    )
    if "body" in data:
        response.read()
    return response


def _requests_request(requests: Any, data: dict[str, Any]) -> Any:
    request = requests.PreparedRequest()
    request.method, request.url, request.headers = data["method"], data["url"], Headers()
    return request


def _requests_response(requests: Any, data: dict[str, Any]) -> Any:
    response = _response_class(requests, data)()
    response.status_code, response.reason, response.encoding = data["status"], data["reason"], data["encoding"]
    response.headers.update(data["headers"])
    response.raw = io.BytesIO(_body(data))
    if "body" in data:
        _ = response.content
    if data["request"]:
        response.request = _requests_request(requests, data["request"])
        response.url = response.request.url
    return response


_BUILDERS: dict[tuple[str, str], Callable[[Any, Any], Any]] = {
    **{(client, "request"): _httpx_request for client in _HTTPX},
    **{(client, "response"): _httpx_response for client in _HTTPX},
    ("requests", "request"): _requests_request,
    ("requests", "response"): _requests_response,
    ("stripe", "error"): lambda stripe, data: stripe.ErrorObject.construct_from(data, None),
}
