"""The ways in which text names its numbers. Nothing here knows a tool, or what a row is for."""
