import json

import pytest

from sgpo.flows.cli import main


@pytest.fixture
def sgpo(finished, capsys, monkeypatch):
    """The command in this process, on the store `finished`. With a status, it returns what was printed."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def command(*arguments, status=None, store=finished):
        capsys.readouterr()
        own = main([*map(str, arguments), "--store", str(store), *(["--json"] if status is None else [])])
        printed = capsys.readouterr()
        assert own == (status or 0), printed.err
        return json.loads(printed.out) if status is None else printed.out + printed.err

    return command
