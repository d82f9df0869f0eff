"""The sgpo library. It never imports Prefect, and its modules are internal: see docs/python.md."""
