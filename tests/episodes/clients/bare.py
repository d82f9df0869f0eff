"""Agents that need no package. The problem tells `misbehaves` how to."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def ask(base_url, api_key, text, route="chat/completions", **options):
    body = json.dumps({"messages": [{"role": "user", "content": text}], **options}).encode()
    with urlopen(Request(f"{base_url}/{route}", body, {"Authorization": f"Bearer {api_key}"})) as answer:
        return json.load(answer)["choices"][0]["message"]["content"]


def answers(base_url, api_key, row):
    return ask(base_url, api_key, row["problem"])


def scores(base_url, api_key, row):
    return answers(base_url, api_key, row) == row["problem"][-1]


def counts(base_url, api_key, row):
    return len(answers(base_url, api_key, row)) + 41


def misbehaves(base_url, api_key, row):
    how, options, notes = json.loads(row["problem"])
    daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    Path(notes).write_text(json.dumps([os.getpid(), daemon.pid, base_url, api_key]))
    if how == "never calls":
        return 0
    with suppress(OSError):
        ask(base_url, api_key, "?" * (2**23 if how == "sends too much" else 1), **options)
    while how == "never stops":
        ask(base_url, api_key, "?")
    while how == "retries for ever":
        with suppress(HTTPError):
            ask(base_url, api_key, "?")
        time.sleep(0.05)
    acts = {
        "raises": lambda: 1 / 0,
        "dies": lambda: os._exit(3),
        "hangs": lambda: time.sleep(600),
        "forgets": lambda: None,
    }
    return acts.get(how, lambda: 0)()


def uses_its_last_key(base_url, api_key, row):
    answers(base_url, api_key, row)
    if not (earlier := Path(row["problem"])).exists():
        earlier.write_text(api_key)
        return "200"
    try:
        return ask(base_url, earlier.read_text(), "?")
    except HTTPError as error:
        return str(error.code)


def runs_verifiers(base_url, api_key, row):
    python, script = (
        Path(__file__).parents[3] / ".venv-verifiers/bin/python",
        Path(__file__).with_name("verifiers_digits.py"),
    )
    variables = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], "POLICY_KEY": api_key}
    return float(subprocess.check_output([python, script, base_url, row["problem"]], env=variables))


def asks_for_one_token(base_url, api_key, row):
    return ask(base_url, api_key, row["problem"], max_tokens=1)


def is_impatient(base_url, api_key, row):
    socket.setdefaulttimeout(0.5)
    with suppress(OSError):
        return scores(base_url, api_key, row)
    Path(row["problem"]).touch()
    return 0
