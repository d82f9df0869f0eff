"""What a run made, read from its record and its artifacts alone: it needs no data, verifier or model."""
