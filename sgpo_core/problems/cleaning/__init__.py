"""Turns rows into clean, distinct problems."""
