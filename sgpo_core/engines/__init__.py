"""The worker group that holds the model and the engines."""
