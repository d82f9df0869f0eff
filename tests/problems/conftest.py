import json
from pathlib import Path

import pytest

from sgpo_core.config.data import Source
from sgpo_core.problems import load_problems


@pytest.fixture(scope="session")
def load():
    """Load a path, or a Source, with a verifier that accepts every gold."""

    def load(path, **options):
        source = path if isinstance(path, Source) else Source(path=path, **options)
        return load_problems(source, 0, lambda golds: [True] * len(golds))

    return load


@pytest.fixture(scope="session")
def pairs(load):
    return lambda path, **options: load(path, **options).problems.select("problem", "answer").rows()


@pytest.fixture
def save(tmp_path):
    """Write bytes or text as they are, and rows as JSON Lines."""

    def save(content, name="problems.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    return save


@pytest.fixture(scope="session")
def public_sets():
    folder = Path(__file__).parents[3] / "shared" / "data" / "problems"
    if not folder.is_dir():
        pytest.skip("the public problem sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def dapo(public_sets, load):
    """DAPO-Math's English problems, as the paper trains on them."""
    return load(public_sets / "dapo_math_17k.parquet", strip=True, exclude=r"\p{Han}")
