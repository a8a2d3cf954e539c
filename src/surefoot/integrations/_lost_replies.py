"""Errors that look like any other, though the tool may have acted.

Frameworks and MCP's SDKs catch a remote tool's timeout, lost connection or crash, and hand the model a message that
invites it to try again. The exception is gone by then, so only the wording tells.
"""

import re

# The statuses by which a provider says that it did nothing. Left out: 408 and 409, which it also sends while it is
# still working on the same key.
REFUSALS = frozenset({400, 401, 403, 404, 405, 406, 410, 411, 412, 413, 414, 415, 422, 428, 429, 431})

_REFUSED_BY_JSON_RPC = r"-3260[012]"
_WORDINGS = (
    # An MCP server: the tool crashed (Python), or it ran and its result was rejected (TypeScript).
    r"Error executing tool \S+$",
    r"(MCP error -32602: )*(Output validation error|Invalid tools/call result|Invalid structured content)",
    # Pydantic AI
    r"Timed out after \S+ (seconds\.$|waiting for)",
    r"Request \S+ timed out$|Timed out while waiting|Connection closed$",
    # LangChain's MCP adapter
    rf"MCP tool '.*' (timed out\.|failed with (?!JSON-RPC error {_REFUSED_BY_JSON_RPC}))",
    # ADK's MCP, agent and OpenAPI tools
    rf"MCP tool execution failed: (?!MCP error {_REFUSED_BY_JSON_RPC}: (?!Invalid tools/call result))",
    r"Unexpected error during MCP tool execution: (?!Failed to create MCP session)|Error running sub-agent: ",
    r"Tool \S+ execution failed\..* Execution Error: Request timed out \((?!Connect|Pool)",
    rf"Tool \S+ execution failed\..* Execution Error: Status Code: (?!{'|'.join(map(str, REFUSALS))})",
)
_LOST_REPLY = re.compile("|".join(_WORDINGS))
_LONGEST = 500


def raise_if_lost(error_text: object) -> None:
    """Call it in an effect's body, which the exception leaves unknown."""
    if isinstance(error_text, str) and _LOST_REPLY.match(error_text[:_LONGEST]):
        raise RuntimeError(f"The tool's error does not say how far it got: {error_text[:_LONGEST]}")


def mcp_error_text(result: object) -> object:
    """The first text of an MCP tool result that is marked as an error."""
    match result:
        case {"isError": True, "content": [{"text": text}, *_]}:
            return text
    return None
