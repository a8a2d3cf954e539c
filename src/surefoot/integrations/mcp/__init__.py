"""`surefoot mcp`: a stdio proxy that guards the tool calls of any MCP server. Its only public face is the command.

pipes: lines in and out. wire: the messages. server: the child process. policy: which tools are effects.
exchange: one request on its way through the server. calls: a tool call's run and its answer. proxy: the relay.
"""
