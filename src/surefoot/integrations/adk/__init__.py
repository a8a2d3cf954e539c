"""A session service and a tool-guarding plugin for Google's Agent Development Kit. See docs/frameworks.md."""

# ruff: noqa: E402
from surefoot.integrations._extras import require

require("google-adk")

from surefoot.integrations.adk._plugin import SurefootPlugin
from surefoot.integrations.adk._sessions import SurefootSessionService

__all__ = ["SurefootPlugin", "SurefootSessionService"]
