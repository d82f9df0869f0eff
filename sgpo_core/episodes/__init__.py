"""Episodes of several turns: tools, users' environments and controllers."""
