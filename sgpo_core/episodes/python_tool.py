"""The built-in tool that runs Python in the sandbox."""

import threading
from collections.abc import Callable

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.cores import usable_cores
from sgpo_core.rewards.code.sandbox import Sandbox

# Models expect a last expression to be shown, as in a notebook. A traceback leaves out these lines of ours.
_NOTEBOOK = """
def _run(source):
    import ast
    try:
        tree = ast.parse(source, "main.py")
        last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
        exec(compile(tree, "main.py", "exec"), globals())
        exec(compile(ast.Interactive(last), "main.py", "single"), globals())
    except Exception as error:
        import traceback
        raise SystemExit("".join(traceback.format_exception_only(type(error), error)).strip()) from None
_run({!r})
"""


def python_tool(settings: VerifierSettings) -> Callable[[str], str]:
    cores = threading.Semaphore(usable_cores())

    def python(code: str) -> str:
        """Runs a Python program, and returns what it prints. Nothing is kept from one call to the next.

        Args:
            code: The program
        """
        with cores, Sandbox(settings) as sandbox:
            ended = sandbox.run_python(_NOTEBOOK.format(code))
        limit = "time" if ended.limit == "clock" else ended.limit
        stopped = f"The program was stopped at its limit on {limit}." if limit else ""
        return "\n".join(filter(None, (ended.stdout.rstrip(), ended.stderr.rstrip(), stopped))) or "It printed nothing."

    return python
