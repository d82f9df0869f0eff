"""Runs a model's programs in a sandbox, against a row's tests."""
