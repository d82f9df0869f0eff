"""Built-in TOML recipes."""
