"""The wordings that the frameworks' own tests do not bring about."""

import pytest

from surefoot.integrations._lost_replies import raise_if_lost


@pytest.mark.parametrize(
    "text",
    [
        "Error executing tool pay",
        "MCP tool 'pay' failed with JSON-RPC error -32603.",
        "MCP tool 'pay' failed with ReadError. The server may be unavailable; retry or continue without it.",
        "MCP tool execution failed: MCP error -32602: Invalid tools/call result: expected text",
        "Unexpected error during MCP tool execution: broken pipe",
        "Error running sub-agent: Do not retry.",
    ],
)
def test_an_error_after_which_the_tool_may_have_acted(text):
    with pytest.raises(RuntimeError, match="how far it got"):
        raise_if_lost(text)


@pytest.mark.parametrize(
    "text",
    [
        "Error executing tool pay: There is no such order.",
        "MCP tool 'pay' failed with JSON-RPC error -32602.",
        "MCP tool execution failed: MCP error -32602: Unknown tool",
        "Unexpected error during MCP tool execution: Failed to create MCP session: task cancelled",
        "Tool pay execution failed. Execution Error: Request timed out (ConnectTimeout).",
        {"code": 7},
    ],
)
def test_an_error_that_is_the_models_to_deal_with(text):
    assert raise_if_lost(text) is None
