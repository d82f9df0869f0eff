"""From a difficulty table to a plan: pure functions on polars frames."""
