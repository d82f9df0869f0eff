"""What a run did cost: counts of work, and the FLOPs that they come to."""
