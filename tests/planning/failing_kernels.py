"""Kernels that take their process with them. A child process imports them from here."""

import os
import signal
import threading

from hintrl.model.attention.hopper import FusedPaged


class Dying(FusedPaged):
    def attend(self, *_):
        os.kill(os.getpid(), signal.SIGKILL)


class Hanging(FusedPaged):
    def attend(self, *_):
        threading.Event().wait()
