"""The math verifier: finds the final answer of a completion, and compares it with the gold."""
