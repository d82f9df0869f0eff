"""A user's script, for which Prefect starts its own temporary server."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

SCRIPT = """
import sys
from sgpo.flows.pipeline import full_pipeline

result = full_pipeline.with_options(flow_run_name="script")(sys.argv[1], store=sys.argv[2])
print(len(result["stages"]))
"""
STATES = (
    "select task.state_type from task_run task join flow_run flow on flow.id = flow_run_id where flow.name = 'script'"
)


def test_a_script_ends_cleanly_with_every_task_recorded(recipe, finished, prefect_home):
    # Cached stages end faster than a server writes their states one by one.
    done = subprocess.run([sys.executable, "-c", SCRIPT, recipe, finished], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    with closing(sqlite3.connect(Path(os.environ["PREFECT_HOME"], "prefect.db"))) as database:
        assert database.execute(STATES).fetchall() == [("COMPLETED",)] * int(done.stdout)
