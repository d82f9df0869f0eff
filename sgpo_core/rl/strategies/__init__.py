"""The batch sources of the strategies that config/strategies.py names."""
