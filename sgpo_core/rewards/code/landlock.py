"""Isolation that needs no namespaces, for containers that allow none: Landlock for files, and seccomp for all else.

Both are prepared here, and the supervisor applies them to each program. Only the rights of Landlock's first version
are used, so that every kernel since 5.13 enforces the same rules.
"""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import sys
import termios
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

_CREATE_RULESET, _ADD_RULE, _ASK_VERSION, _PATH_BENEATH = 444, 445, 1, 1
_EXECUTE, _WRITE, _READ, _LIST, _REMOVE_FOLDER, _REMOVE, _MAKE_FOLDER, _MAKE = 1, 2, 4, 8, 16, 32, 128, 256
_ALL_RIGHTS = 2**13 - 1
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
_NEW_NAMESPACES = 0x7E020000
# A program keeps sgpo's user id, so nothing here may reach another process, or a file that Landlock does not guard.
# There is no `socket`, `kill`, `ptrace`, `truncate` or `chown`, and no `setsid` with which to leave its process group.
_SYSTEM_CALLS = """
read write readv writev pread64 pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2 sendfile ftruncate fsync
fdatasync stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents getdents64 getcwd
chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 umask
brk mmap munmap mremap mprotect madvise membarrier futex rseq set_robust_list set_tid_address arch_prctl
fork vfork execve exit exit_group wait4 waitid restart_syscall sched_yield sched_getaffinity getcpu
rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigtimedwait sigaltstack pause alarm setitimer getitimer
clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage getrlimit setrlimit sysinfo uname
getpid getppid gettid getpgrp getuid geteuid getgid getegid getgroups getrandom
poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2 sendto recvfrom shutdown getsockname
"""


def why_unavailable() -> str | None:
    if sys.platform != "linux":
        return "it is Linux's"
    if _system_call(_CREATE_RULESET, None, 0, _ASK_VERSION) < 1:
        return f"it needs Linux 5.13 and Docker 23, and this system says: {os.strerror(ctypes.get_errno())}"
    try:
        system_call_filter()
    except (ImportError, RuntimeError, OSError) as error:
        return f"its filter needs libseccomp (apt-get install libseccomp2): {error}"
    return None


def readable(shown: Iterable[Path], hidden: Path) -> Iterator[tuple[Path, int]]:
    """Landlock can only allow, so the folders around the hidden one are allowed entry by entry."""
    for path in dict.fromkeys(own.resolve() for own in shown if own.exists()):
        if not hidden.is_relative_to(path):
            yield path, _READ | _EXECUTE | (_LIST if path.is_dir() else 0)
        elif path != hidden:
            yield path, _LIST
            yield from readable((own for own in path.iterdir() if not own.is_symlink()), hidden)


def ruleset(rules: Iterable[tuple[Path, int]], work: Path, packages: Path) -> int:
    """Its file descriptor. Programs can write in `work`, but make no links there for the supervisor to follow."""
    writable = _READ | _WRITE | _EXECUTE | _LIST | _MAKE | _MAKE_FOLDER | _REMOVE | _REMOVE_FOLDER
    own = [(work, writable), (packages, _LIST), *((Path(device), _READ | _WRITE) for device in _DEVICES)]
    descriptor = _checked(_system_call(_CREATE_RULESET, struct.pack("Q", _ALL_RIGHTS), 8, 0))
    try:
        for path, rights in (*rules, *own):
            opened = os.open(path, os.O_PATH)
            result = _system_call(_ADD_RULE, descriptor, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
            os.close(opened)
            _checked(result)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@cache
def system_call_filter() -> bytes:
    """A call that is not listed looks unknown to the kernel, upon which libraries use an older one."""
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, Arg, SyscallFilter  # type: ignore[import-untyped]

    allowed: list[tuple[str, list[Arg]]] = [(name, []) for name in _SYSTEM_CALLS.split()]
    allowed += [("clone", [Arg(0, MASKED_EQ, _NEW_NAMESPACES, 0)]), ("prlimit64", [Arg(0, EQ, 0)])]
    allowed += [("socketpair", [Arg(0, EQ, socket.AF_UNIX), Arg(1, MASKED_EQ, 0xF, socket.SOCK_STREAM)])]
    commands = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL)
    allowed += [("fcntl", [Arg(1, EQ, command)]) for command in commands]
    requests = (termios.TCGETS, termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX)
    allowed += [("ioctl", [Arg(1, EQ, request)]) for request in requests]
    # Before Linux 6.2, Landlock lets a file be emptied by opening it with O_TRUNC but not for writing.
    for mask, flags in ((os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)):
        allowed += [("open", [Arg(1, MASKED_EQ, mask, flags)]), ("openat", [Arg(2, MASKED_EQ, mask, flags)])]
    rules = SyscallFilter(ERRNO(errno.ENOSYS))
    for name, conditions in allowed:
        rules.add_rule(ALLOW, name, *conditions)
    # Landlock does not guard a file's mode. A linker is told that it was set, and the supervisor sets it.
    for name in ("chmod", "fchmod", "fchmodat"):
        rules.add_rule(ERRNO(0), name)
    with TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


def _system_call(*arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(own) if isinstance(own, int) else own for own in arguments]
    return int(_libc().syscall(*words))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
