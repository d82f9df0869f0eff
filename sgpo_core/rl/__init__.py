"""The algorithm, with no store and no Prefect. It needs only torch and transformers."""
