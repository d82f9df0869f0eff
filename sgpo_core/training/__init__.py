"""Objectives, learners and the loop. Needs only torch and transformers."""
