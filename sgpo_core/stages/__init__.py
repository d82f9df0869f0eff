"""The stages, one file for each kind of artifact, and the DAG that gives their order."""
