"""Which tools are effects: all of them, unless the user says otherwise or chooses to believe the server."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from surefoot.integrations.mcp.wire import as_object


@dataclass
class Policy:
    name: str  # identical calls are held among the proxies that share it
    read_only: Collection[str]
    trust_hints: bool
    hold_errors: bool
    hold_tool: bool
    supervision: dict[str, Any]  # options of a step or an effect
    _listed: dict[str, dict[str, Any]] = field(default_factory=dict)

    def learn(self, listing: dict[str, Any]) -> None:
        """Take a page of `tools/list`."""
        tools = listing.get("tools")
        for tool in map(as_object, tools if isinstance(tools, list) else ()):
            if isinstance(tool.get("name"), str):
                self._listed[tool["name"]] = tool

    def forget(self) -> None:
        self._listed.clear()

    def is_repeatable(self, tool: str) -> bool:
        hints = as_object(self._listed.get(tool, {}).get("annotations")) if self.trust_hints else {}
        return tool in self.read_only or hints.get("readOnlyHint") is True or hints.get("idempotentHint") is True

    def may_have_output_schema(self, tool: str) -> bool:
        return tool not in self._listed or self._listed[tool].get("outputSchema") is not None
