"""How a model's programs are run and scored."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from sgpo_core.config.data import Texts
from sgpo_core.config.section import Section


class CodeSettings(Section):
    score: Literal["all", "share", "speed"] = "all"
    """What a program earns: 1 if it passes `all` tests, the `share` that it passes, or more for its `speed`."""
    file: str = Field(default="main.py", pattern=r"^\w[\w.+-]*$")
    """The name that a program in another language is saved under, such as `main.c`."""
    compile: str | None = Field(default=None, min_length=1)
    """A shell command that builds that file, such as `gcc -O2 -o main main.c`."""
    run: str | None = Field(default=None, min_length=1)
    """A shell command that runs the program, such as `./main`. Unset: the program is in Python."""

    @property
    def instruction(self) -> str:
        return f"Answer with {f'the code of {self.file}' if self.run else 'Python code'} in one block."

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (given := self.changed("file", "compile")) and not self.run:
            raise ValueError(f"reward.code.{given[0]} needs reward.code.run")
        return self


class SandboxSettings(Section):
    processes: PositiveInt = 16
    """The most processes and threads that a program may have."""
    file_mb: PositiveInt = 64
    """The most that a program may write to files, in MiB."""
    output_mb: PositiveInt = 16
    """The most that a program may print or return, in MiB."""
    packages: Texts = ("numpy", "scipy", "sympy", "mpmath")
    """The installed packages that programs and tests may import, beside the standard library."""
    folders: Texts = ()
    """Further folders that programs may read, such as a compiler's. Their `bin` joins the search path."""
    command: str | None = Field(default=None, min_length=1)
    """A command that starts an isolated Python in place of sgpo's own sandbox, such as a container's."""
    isolate: bool = True
    """With false, programs can reach all your files and the network. It is only for a disposable container."""

    def identity(self) -> dict[str, Any]:
        """What may decide a program's result."""
        return self.model_dump(mode="json", exclude={"isolate"})
