"""The command that starts an isolated Python: bubblewrap's, Landlock's where that cannot start, or the user's own."""

import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from sgpo_core.config.code import SandboxSettings
from sgpo_core.errors import InputError
from sgpo_core.rewards.code import landlock

REMEDY = (
    "On Linux, install bubblewrap (apt-get install bubblewrap) and allow user namespaces, or use a kernel with "
    "Landlock. Elsewhere, set reward.sandbox.command. docs/rewards.md explains each."
)
# Not all of /usr, since images keep their application in /usr/src.
_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/include", "/usr/local/bin", "/usr/local/lib"),
)
PACKAGES = "/packages"
_VARIABLES = {"LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "PYTHONINTMAXSTRDIGITS": "0", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Isolation:
    described: str
    python: tuple[str, ...]
    """Python's own arguments follow it."""
    variables: dict[str, str] | None
    """With None, the command gets ours, and passes on what it chooses."""
    packages: tuple[Path, ...] = ()
    is_bubblewrap: bool = False
    landlock_rules: tuple[tuple[Path, int], ...] = ()


@cache
def isolation(settings: SandboxSettings) -> Isolation:
    if settings.command:
        try:
            return Isolation("reward.sandbox.command", tuple(shlex.split(settings.command)), None)
        except ValueError as error:
            raise InputError(f"reward.sandbox.command cannot be split into words: {error}") from None
    python, folders = Path(sys.executable).resolve(), list(map(_folder, settings.folders))
    search_path = [*(str(folder / "bin") for folder in folders), "/usr/local/bin", "/usr/bin", "/bin"]
    variables, packages = _VARIABLES | {"PATH": ":".join(search_path)}, _package_files(settings)
    if not settings.isolate:
        return Isolation("no isolation", (str(python), "-S"), variables, packages)
    shown = [*map(Path, _SYSTEM), python, Path(sys.base_prefix).resolve() / "lib", *folders]
    # Other packages may hold a benchmark's answers, or the user's own code.
    hidden = Path(sysconfig.get_path("purelib", vars={"base": sys.base_prefix})).resolve()
    command = (*_bubblewrap(shown, hidden, packages), str(python), "-S")
    if not (why_not := _why_it_fails(command)):
        return Isolation("bubblewrap", command, variables, packages, is_bubblewrap=True)
    if nor := landlock.why_unavailable():
        raise InputError(f"Programs need a sandbox, but {why_not}, and Landlock cannot stand in ({nor}). {REMEDY}")
    rules = tuple(landlock.readable([*shown, *packages], hidden))
    return Isolation(f"Landlock and seccomp, since {why_not}", (str(python), "-S"), variables, packages, False, rules)


def _bubblewrap(shown: list[Path], hidden: Path, packages: tuple[Path, ...]) -> list[str]:
    options = ["--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"]
    options += ["--hostname", "sandbox", "--die-with-parent", "--new-session", "--as-pid-1", "--tmpfs", "/tmp"]
    options += [word for path in map(str, shown) for word in ("--ro-bind-try", path, path)]
    if hidden.is_dir() and any(map(hidden.is_relative_to, shown)):
        options += ["--tmpfs", str(hidden), "--remount-ro", str(hidden)]
    options += [word for file in packages for word in ("--ro-bind", str(file), f"{PACKAGES}/{file.name}")]
    options += [word for name in ("null", "zero", "urandom") for word in ("--dev-bind", f"/dev/{name}", f"/dev/{name}")]
    options += ["--symlink", "/tmp", "/dev/shm", "--symlink", "/tmp/.stdin", "/dev/stdin", "--remount-ro", "/"]
    return [shutil.which("bwrap") or "bwrap", *options, "--chdir", "/tmp"]


def _why_it_fails(bubblewrap: tuple[str, ...]) -> str | None:
    """Whether a container allows namespaces shows only when one is made."""
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed"
    trial = subprocess.run([*bubblewrap, "-c", ""], env={}, capture_output=True, text=True, errors="replace")
    return f"bubblewrap cannot start ({trial.stderr.strip()[:200]})" if trial.returncode else None


def _folder(name: str) -> Path:
    if not (folder := Path(name).expanduser().absolute()).is_dir():
        raise InputError(f"reward.sandbox.folders names {name}, which is no folder.")
    return folder


def _package_files(settings: SandboxSettings) -> tuple[Path, ...]:
    files = []
    for name in settings.packages:
        if not (name.isidentifier() and (spec := find_spec(name))):
            raise InputError(f"reward.sandbox.packages names {name!r}, which cannot be imported here.")
        own = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
        # A wheel keeps its shared libraries beside the package.
        files += [file for file in (own, own.with_name(f"{name}.libs")) if file.exists()]
    return tuple(dict.fromkeys(files))
