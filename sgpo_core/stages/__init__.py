"""One file for each kind of artifact, and the cache that finds or makes them."""
