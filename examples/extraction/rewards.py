"""A verifier that gives partial credit, with its arguments bound by name."""

import json


def share_of_fields(*, completion, prefill, ground_truth):
    try:
        found, _ = json.JSONDecoder().raw_decode(prefill + completion)
    except json.JSONDecodeError:
        return 0.0
    if not isinstance(found, dict):
        return 0.0
    right = sum(found.get(name) == value for name, value in ground_truth.items())
    # A field too many costs as much as one too few.
    return right / len(found.keys() | ground_truth.keys())
