"""Finds the files of a source: on a disk, on the hub, or generated."""
