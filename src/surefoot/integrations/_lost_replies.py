"""Finds the errors after which a tool may have acted, among those that a framework would hand to the model.

Frameworks catch a remote tool's timeout, lost connection or crash, and invite the model to try again. Where the
exception behind such a message can be had, its type, causes and code decide: a failure on the way is unknown unless it
proves a refusal. Wording decides only where nothing but text is left, as when the error crossed MCP's wire.
"""

import re

from surefoot.integrations._http_errors import NETWORK_FAULTS, REFUSALS, answer_in, causes, class_names

# JSON-RPC errors that turn a request away: for its method, parameters, headers, capabilities or version, or to log in
# first. Left out: -32700 and -32600, which MCP's clients and bridges make up for a reply that they cannot use.
_REFUSAL_CODES = frozenset({-32601, -32602, -32020, -32021, -32022, -32042})

# Classes are known by name, since the libraries are optional, and httpx and httpx2 each have their own.
_MCP_ERRORS = {"MCPError", "McpError"}
_NOT_SENT = {
    *("ConnectionRefusedError", "gaierror"),
    *("ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol"),  # httpx, requests
    *("ClientConnectorError", "ConnectionTimeoutError"),  # aiohttp
    *("NewConnectionError", "ConnectTimeoutError"),  # urllib3
    "SessionNotFoundError",  # MCP
}
_SENT_OR_NOT = {"ConnectionError", "APIConnectionError"}  # requests and the SDKs: only the cause tells
_CUT_OFF = {
    *NETWORK_FAULTS,
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("ClosedResourceError", "BrokenResourceError", "EndOfStream"),  # anyio
}

_WORDINGS = {
    "MCP's Python SDK: the tool crashed": r"(Error executing tool \S+?: )*Error executing tool \S+$",
    "FastMCP: the tool crashed or timed out": r"Error calling tool ['\"]|Upstream request timed out",
    "MCP's TypeScript SDK: the tool ran, and its result was rejected": (
        r"(MCP tool execution failed: )?(MCP error -32602: )*"
        r"(Output validation error|Invalid (tools/call result|task creation result|structured content))"
    ),
    "Surefoot's own proxy holds the call": r".*Do not retry\. .* (may or may not have happened|still in flight)",
    "ADK: an agent tool failed": r"Error running sub-agent: ",
    "ADK: an OpenAPI tool got no refusal": (
        r"Tool \S+ execution failed\..* Execution Error: "
        rf"(Request timed out \((?!Connect|Pool)|Status Code: (?!{'|'.join(map(str, REFUSALS))}))"
    ),
}
_LOST_REPLY = re.compile("|".join(_WORDINGS.values()))
_LONGEST = 500


def raise_if_lost(text: object, cause: BaseException | None = None, *, hold_errors: bool = False) -> None:
    """Call it in an effect's body with a tool's error, and the exception behind it if that is known.

    It raises, and so leaves the effect unknown, unless the error is the tool's own word or proves a refusal. With
    `hold_errors`, the tool's own word is not taken either.
    """
    is_refused = _is_refused(cause)
    is_lost = hold_errors if is_refused is None else not is_refused
    if is_lost or _is_worded_as_lost(text):
        raise RuntimeError(f"The tool's error does not say how far it got: {str(text)[:_LONGEST]}") from cause


def is_json_rpc_refusal(code: object, message: object) -> bool:
    return isinstance(code, int) and code in _REFUSAL_CODES and not _is_worded_as_lost(message)


def proves_refusal(error: BaseException) -> bool:
    return _is_refused(error) is True


def mcp_error_text(result: object) -> str | None:
    """The first text of an MCP tool result that is marked as an error. None for any other result."""
    match result:
        case {"isError": True, "content": [{"text": str(text)}, *_]}:
            return text
        case {"isError": True}:
            return ""
    return None


def _is_worded_as_lost(text: object) -> bool:
    return isinstance(text, str) and _LOST_REPLY.match(text[:_LONGEST]) is not None


def _is_refused(error: BaseException | None) -> bool | None:
    """What the outermost error that is about a request says of it. None if there is no such error.

    `raise ... from None` hides an error's context from a traceback, but the context is still what happened.
    """
    verdict = None
    for each in causes(error, implicit=True):
        names = class_names(each)
        if isinstance(each, BaseExceptionGroup):
            verdicts = {_is_refused(member) for member in each.exceptions} - {None}
            return all(verdicts) if verdicts else verdict
        if names & _NOT_SENT:
            return True
        if names & _MCP_ERRORS:
            return is_json_rpc_refusal(getattr(getattr(each, "error", None), "code", None), str(each))
        if (answer := answer_in(each)) is not None and answer.status >= 200:
            return answer.status in REFUSALS
        if type(each).__name__ in _SENT_OR_NOT:
            verdict = False
        elif names & _CUT_OFF:
            return False
    return verdict
