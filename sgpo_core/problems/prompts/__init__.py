"""Turns problems into prompts."""
