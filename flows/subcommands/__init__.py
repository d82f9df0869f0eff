"""Each subcommand is a function from its arguments to its `--json` object and what the terminal shows instead."""
