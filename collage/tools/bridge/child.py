"""Running a program so that its signals and its exit code are as they would be without Collage."""

import ctypes
import os
import resource
import signal
import subprocess
from collections.abc import Mapping, Sequence

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGALRM}
_PASSED_ON |= {signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH}
_FROM_THE_KERNEL = 0x80  # SI_KERNEL
_SET_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG


def run(program: Sequence[str], environment: Mapping[str, str]) -> int:
    """Gives its exit code, or minus the signal that ended it."""
    prctl, pending = ctypes.CDLL(None).prctl, list[int]()
    # One that is ignored, as under nohup, stays ignored in the program.
    passed = {each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN}
    before = {each: signal.signal(each, lambda got, _: pending.append(got)) for each in passed}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        child = subprocess.Popen(
            program,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: prctl(_SET_DEATH_SIGNAL, signal.SIGKILL),
        )
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited := {*passed, signal.SIGCHLD})
        while child.poll() is None:
            while pending:  # those that came between two waits
                child.send_signal(pending.pop(0))
            got = signal.sigtimedwait(awaited, 0.2)
            if got and got.si_signo in passed and not _has_had(got):
                pending.append(got.si_signo)
        return child.returncode
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for each, handler in before.items():
            signal.signal(each, handler)


def _has_had(got: signal.struct_siginfo) -> bool:
    """A terminal sends Ctrl-C to the program too. When it hangs up, it tells only the leader."""
    leads = got.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
    return got.si_code == _FROM_THE_KERNEL and not leads


def end_as(code: int) -> int:
    """Ends this process by the same signal, if one ended the program."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code
