"""Tiny models, problem files and runs that the tests share."""
