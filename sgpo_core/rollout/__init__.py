"""Samplers: prompts in, rollouts out. Needs only torch and transformers."""
