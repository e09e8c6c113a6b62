"""Takes a slice from whatever state it is in to the end of its job. Time is counted in polls."""

import re
import time
from pathlib import Path

from bundle import LaunchError
from rental import MOST_TRIES, Rental, say

READY = {"ACTIVE", "READY"}
GONE = {"PREEMPTED", "TERMINATED", "STOPPED", "SUSPENDED", "SUSPENDING", "DELETING", "MISSING"}
IN_REPAIR = {"REPAIRING", "RESTARTING", "REIMAGING"}
NO_CAPACITY = re.compile(r"capacity|stockout|not enough resources|insufficient|try again", re.IGNORECASE)
MOST_SLICES = 100
SETTLING_POLLS = 3  # a preemption ends the job before the slice's state says so
UNREACHABLE_POLLS = 240  # an hour, by default
HEALTHY_POLLS = 80  # a job that ran this long was not failing at its start
MOST_EARLY_ENDS = 5


class Supervisor:
    def __init__(self, tpu: Rental, bundle: Path) -> None:
        self.tpu, self.bundle, self.name = tpu, bundle, tpu.job.name
        self.slices = self.early_ends = self.failed_starts = 0
        self.running = self.ended = self.unreachable = 0  # polls in a row

    def run(self) -> int:
        """The job's status. When it raises LaunchError, no job is running."""
        last = ""
        while True:
            if (state := self.tpu.state()) != last:
                say(f"{self.name} is {state}." if state != "MISSING" else f"Creating {self.name}.")
                last = state
            if state == "FAILED":
                self._wait_for_capacity(self.tpu.failure())
            if state in GONE or state == "FAILED" or self.unreachable > UNREACHABLE_POLLS:
                self._create()
            elif state in IN_REPAIR:
                self.unreachable += 1
            elif state in READY and (status := self._watch(set(self.tpu.poll()))) is not None:
                return status
            time.sleep(self.tpu.job.poll_seconds)

    def _create(self) -> None:
        self.tpu.delete()
        if (slices := self.slices + 1) > MOST_SLICES:
            raise LaunchError(f"{self.name} was requested {MOST_SLICES} times, and the job has not ended.")
        self.slices, self.ended, self.unreachable, self.running = slices, 0, 0, 0
        try:
            self.tpu.create()
        except LaunchError as error:
            if not self.tpu.job.spot:
                raise
            self._wait_for_capacity(str(error))

    def _wait_for_capacity(self, cause: str) -> None:
        if not NO_CAPACITY.search(cause):
            raise LaunchError(f"The request for {self.name} failed: {cause}")
        say(f"There is no capacity for {self.name} ({cause}). Trying again.")
        time.sleep(self.tpu.job.poll_seconds * min(2**self.slices, 40))

    def _watch(self, statuses: set[str]) -> int | None:
        self.unreachable = 0 if statuses else self.unreachable + 1
        if statuses == {"0"}:
            return 0
        if statuses == {"absent"}:
            self._start("Installing and starting.")
        elif not (ended := statuses - {"0", "running"}):
            self.running, self.ended = self.running + bool(statuses), 0
        elif (polls := self.ended + 1) <= SETTLING_POLLS:
            self.ended = polls
        else:
            codes = sorted(int(status) for status in ended if status.isdigit())
            # Stopped from outside, or left without its peers. Any other status is the job's own verdict.
            interrupted = ended & {"killed", "absent", "143"} or all(x == 42 or x > 130 for x in codes)
            self.early_ends = 0 if self.running > HEALTHY_POLLS else self.early_ends + 1
            if not interrupted or self.early_ends > MOST_EARLY_ENDS:
                return codes[0] if codes else 1
            self._start(f"The job was interrupted ({', '.join(sorted(ended))}). Starting it again.")
        return None

    def _start(self, message: str) -> None:
        say(message)
        try:
            self.tpu.start(self.bundle)
            self.failed_starts = self.running = self.ended = 0
        except LaunchError as error:  # ssh often refuses a machine's first connections
            self.failed_starts += 1
            if self.failed_starts >= MOST_TRIES:
                raise
            say(f"{error} Trying again.")
