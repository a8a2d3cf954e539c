"""What an HTTP client's error says: whether the provider refused the request, and whether and when to try again.

Errors are read by their attributes and class names, so no client library is imported.
"""

import re
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

import surefoot

# The statuses by which a provider says that it did nothing. Left out: 408 and 409, which it also sends while it is
# still working on the same key; and 406, which web frameworks send after the handler ran, when they render its reply.
REFUSALS = frozenset({400, 401, 403, 404, 405, 410, 411, 412, 413, 414, 415, 422, 428, 429, 431})

_PASSING = frozenset({408, 409, 425, 429, *range(500, 600)}) - {501, 505}
_PASSING_IF_TIMED = (403, 413)  # with Retry-After, these are rate limits
# AWS throttles with a 400, and an error in a model's stream comes after a 200. Only the code tells.
_PASSING_CODES = re.compile(
    r"Throttl|ThroughputExceeded|^(TooManyRequests|SlowDown|RequestTimeout|PriorRequestNotComplete)"
    r"|^(RequestLimitExceeded|BandwidthLimitExceeded|LimitExceededException|TransactionInProgress)"
    r"|^rate_limit|^(overloaded|timeout)_error$"
)
_STREAM_FAULTS = {"api_error", "server_error"}
_LASTING_CODES = {"insufficient_quota"}  # OpenAI's 429 for an account without credit
NETWORK_FAULTS = {
    *("ConnectionError", "TimeoutError", "gaierror", "IncompleteRead", "SSLEOFError"),  # the standard library
    *("NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError"),  # httpx and httpx2
    *("Timeout", "ChunkedEncodingError", "RetryError"),  # requests, with a ConnectionError of its own
    *("HTTPClientError", "IncompleteReadError"),  # botocore, likewise
    *("APIConnectionError", "RetryableError"),  # anthropic, openai and stripe
}
_LASTING_FAULTS = {"SSLCertVerificationError", "UnsupportedProtocol", "LocalProtocolError", "InvalidURL"}
_LASTING_FAULTS |= {"InvalidSchema", "MissingSchema", "InvalidHeader"}
_LONGEST_PAUSE = 7 * 86400


def transient(error: BaseException) -> bool | float:
    """For `retry_if=`: False to stop, True for the usual backoff, or the seconds that the provider asked for.

    It knows the errors of httpx, httpx2, requests, urllib and the anthropic, openai, stripe and boto3 SDKs, also as
    the cause of another error. It stops at any other. It only advises: an unknown effect is still sent again only
    under its contract.
    """
    for each in causes(error):
        if isinstance(each, BaseExceptionGroup):
            verdicts = [transient(member) for member in each.exceptions]
            return all(verdicts) and max((pause for pause in verdicts if pause is not True), default=True)
        if (answer := answer_in(each)) is not None:
            return _verdict(answer)
        if class_names(each) & NETWORK_FAULTS:
            return not any(class_names(cause) & _LASTING_FAULTS for cause in causes(each, implicit=True))
    return False


class _Answer(NamedTuple):
    status: int
    headers: dict[str, str]  # named in lower case
    codes: set[str]


def causes(error: BaseException | None, *, implicit: bool = False) -> Iterator[BaseException]:
    """An error that is raised while handling another is usually a new fault, but `NotApplied` reports the old one."""
    seen = set()
    while isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        yield error
        is_wrapper = implicit or isinstance(error, surefoot.NotApplied) or "URLError" in class_names(error)
        error = error.__cause__ or (error.__context__ if is_wrapper else None)


def class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def answer_in(error: BaseException) -> _Answer | None:
    response = getattr(error, "response", None)
    status: Any
    if isinstance(response, Mapping):  # botocore
        metadata = response.get("ResponseMetadata", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
        codes = [response.get("Error", {}).get("Code")]
    else:
        status = _attribute((response, error), "status_code", "http_status", "status")
        headers = _attribute((response, error), "headers")
        codes = [getattr(error, name, None) for name in ("code", "type")]
    named = {code for code in codes if isinstance(code, str)}
    if status is None and named and "APIError" in class_names(error):  # openai keeps no response for a stream's error
        status = 200
    if not isinstance(status, int):
        return None
    pairs = headers.items() if hasattr(headers, "items") else ()
    return _Answer(status, {str(name).lower(): str(value).strip() for name, value in pairs}, named)


def _attribute(holders: tuple[object, ...], *names: str) -> Any:
    found = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in found if value is not None), None)


def _verdict(answer: _Answer) -> bool | float:
    status, headers, codes = answer
    pause = _pause(headers)
    advice = headers.get("x-should-retry") or headers.get("stripe-should-retry")
    if advice in ("true", "false"):
        may_pass = advice == "true"
    else:
        may_pass = not codes & _LASTING_CODES and (
            status in _PASSING
            or (status in _PASSING_IF_TIMED and "retry-after" in headers)
            or (status < 300 and bool(codes & _STREAM_FAULTS))
            or any(map(_PASSING_CODES.search, codes))
        )
    return may_pass and pause <= _LONGEST_PAUSE and (pause or True)


def _pause(headers: dict[str, str]) -> float:
    """The longest that any header asks for, or 0."""
    pauses = [0.0]
    for name, per_second in (("retry-after", 1), ("retry-after-ms", 1000), ("x-amz-retry-after", 1000)):
        # A header that came twice is joined with a comma.
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?(, ?[0-9]+)*", headers.get(name, "")):
            pauses += (float(number) / per_second for number in headers[name].split(","))
    if (until := _http_date(headers.get("retry-after"))) is not None:
        pauses.append(until - (_http_date(headers.get("date")) or time.time()))  # its clock may differ from ours
    return max(pauses)


def _http_date(text: str | None) -> float | None:
    try:
        parts = parsedate_tz(text)
        return None if parts is None else float(mktime_tz((*parts[:9], parts[9] or 0)))
    except (ValueError, OverflowError):
        return None
