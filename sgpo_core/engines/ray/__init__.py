"""Engines as Ray actors: their placement, their ranks, and what happens when one dies."""
