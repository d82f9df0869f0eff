"""The command that starts an isolated Python: bubblewrap's, or the user's own."""

import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from sgpo_core.config.code import SandboxSettings
from sgpo_core.errors import InputError

REMEDY = (
    "On Linux, install bubblewrap (apt-get install bubblewrap) and allow user namespaces. A container needs "
    "--security-opt seccomp=unconfined --security-opt apparmor=unconfined. Elsewhere, set reward.sandbox.command. "
    "docs/code.md explains each."
)
# Not all of /usr, since images keep their application in /usr/src.
_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/include", "/usr/local/bin", "/usr/local/lib"),
)
_PACKAGES = "/packages"
_VARIABLES = {"LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "PYTHONINTMAXSTRDIGITS": "0", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Isolation:
    python: tuple[str, ...]
    """Python's own arguments follow it."""
    variables: dict[str, str] | None
    """With None, the command gets ours, and passes on what it chooses."""
    packages: tuple[str, ...] = ()
    """Folders for `sys.path`."""
    is_bubblewrap: bool = False


@cache
def isolation(settings: SandboxSettings) -> Isolation:
    if settings.command:
        try:
            return Isolation(tuple(shlex.split(settings.command)), None)
        except ValueError as error:
            raise InputError(f"reward.sandbox.command cannot be split into words: {error}") from None
    python, folders = Path(sys.executable).resolve(), list(map(_folder, settings.folders))
    search_path = [*(str(folder / "bin") for folder in folders), "/usr/local/bin", "/usr/bin", "/bin"]
    variables, packages = _VARIABLES | {"PATH": ":".join(search_path)}, _package_files(settings)
    if not settings.isolate:
        return Isolation((str(python), "-S"), variables, tuple({str(file.parent): None for file in packages}))
    if not (bwrap := shutil.which("bwrap")):
        raise InputError(f"Programs need a sandbox, and bubblewrap is not installed. {REMEDY}")
    shown = [*_SYSTEM, str(python), str(Path(sys.base_prefix).resolve() / "lib")]
    options = ["--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"]
    options += ["--hostname", "sandbox", "--die-with-parent", "--new-session", "--as-pid-1", "--tmpfs", "/tmp"]
    options += [word for path in (*shown, *map(str, folders)) for word in ("--ro-bind-try", path, path)]
    # Other packages may hold a benchmark's answers, or the user's own code.
    installed = Path(sysconfig.get_path("purelib", vars={"base": sys.base_prefix})).resolve()
    if installed.is_dir() and any(map(installed.is_relative_to, shown)):
        options += ["--tmpfs", str(installed), "--remount-ro", str(installed)]
    options += [word for file in packages for word in ("--ro-bind", str(file), f"{_PACKAGES}/{file.name}")]
    options += [word for name in ("null", "zero", "urandom") for word in ("--dev-bind", f"/dev/{name}", f"/dev/{name}")]
    options += ["--symlink", "/tmp", "/dev/shm", "--symlink", "/tmp/.stdin", "/dev/stdin", "--remount-ro", "/"]
    return Isolation((bwrap, *options, "--chdir", "/tmp", str(python), "-S"), variables, (_PACKAGES,), True)


def _folder(name: str) -> Path:
    if not (folder := Path(name).expanduser().absolute()).is_dir():
        raise InputError(f"reward.sandbox.folders names {name}, which is no folder.")
    return folder


def _package_files(settings: SandboxSettings) -> list[Path]:
    files = []
    for name in settings.packages:
        if not (name.isidentifier() and (spec := find_spec(name))):
            raise InputError(f"reward.sandbox.packages names {name!r}, which cannot be imported here.")
        own = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
        # A wheel keeps its shared libraries beside the package.
        files += [file for file in (own, own.with_name(f"{name}.libs")) if file.exists()]
    return files
