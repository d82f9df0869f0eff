"""Entry points: the Prefect flows, their deployments and the `sgpo` command."""
