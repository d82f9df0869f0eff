"""Prefect takes no dotted parameter names, so the settings that change most often are parameters of their own."""

from collections.abc import Sequence


def as_overrides(
    overrides: Sequence[str] | None, model: str | None, train_data: str | None, alpha: float | None = None
) -> list[str]:
    named = {"model": model, "data.train": train_data, "plan.alpha": alpha}
    return [*(overrides or ()), *(f"{key}={value}" for key, value in named.items() if value is not None)]
