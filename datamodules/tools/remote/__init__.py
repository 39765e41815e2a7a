"""Tools that run in a server: MCP and NeMo Gym."""
