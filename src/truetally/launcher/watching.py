"""The leading launcher's work: it reads all ranks' files, and gives them to their jobs."""

import signal
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from truetally.analysis.finding import Finding
from truetally.analysis.stalls import Place, is_a_stall, place_of, stalled, went_on
from truetally.launcher import deaths, spool
from truetally.launcher.job import Job
from truetally.launcher.nodes import STOP, Node
from truetally.launcher.processes import Process
from truetally.runlog.record import Record
from truetally.runlog.run import Failure

_ANSWER_SECONDS = 1.5  # for the ranks' stacks

_NO_TORCH = (
    "Nothing was watched: no process ran a backward pass or a loss of torch's. If the command does "
    "train, its Python may run with -I, -E or -S, or without the launcher's PYTHONPATH: a shell "
    "script must add to that variable and not replace it, and a container must be given it."
)


class Watcher:
    """A command may start several jobs, such as one after a restart. Each is a run in the log."""

    def __init__(
        self,
        node: Node,
        out: Path,
        command: Sequence[str],
        stall_after: float,
        stops: bool,
        say: Callable[[str], None],
    ) -> None:
        self._node, self._out, self._command, self._say = node, out, command, say
        self._stall_after, self._stops = stall_after, stops
        self._hide = Record(command=command).hide  # which also asks git, before anyone commits
        self._processes: dict[Path, Process] = {}
        self._job_of: dict[Process, Job] = {}
        self._notes: dict[Process, list[spool.Note]] = {}
        self.jobs: list[Job] = []
        self.stopped_by: Finding | None = None
        self._progress: object = None
        self._step = 0  # at that progress
        self._since, self._longest, self._asked = time.monotonic(), 0.0, 0.0
        self._stall: tuple[Job, Finding] | None = None

    def look(self) -> None:
        """Take what the ranks have written since the last look."""
        self._read()
        for job in self._open_jobs():
            is_followed = job is not self.jobs[-1] and self.jobs[-1].has_trained
            if is_followed and not any(p.is_alive for p in job.ranks.processes.values()):
                self._read()
                self._close(job, [])
            elif job.has_trained:
                job.advance()
        self._mind_stalls()

    def close(self, status: int, signals: Sequence[int]) -> None:
        """End the jobs. `signals` are those that the launcher has had."""
        self._read()
        ends = [process.end for process in self._processes.values()]
        if any(end and end.has_own_tally for end in ends):
            self._say("the script has a Tally of its own, and was left to it")
            if not any(job.has_trained for job in self.jobs):
                self.jobs = []
                return
        trained = [job for job in self.jobs if job.has_trained]
        last = (trained or self.jobs or [self._new_job(1)])[-1]
        if trained and any(job.ranks.processes and job not in trained for job in self.jobs):
            last.note("A process that only evaluated, and took no training step, was left out.")
        self.jobs = trained or [last]
        refusals = [path.read_text(errors="replace") for path in self._files(".unwatched")]
        for text in refusals or [_NO_TORCH] * (not last.ranks.processes and not status):
            last.note(text, is_alarm=not trained)
        if self._stall and not status:
            self._go_on()
        for job in self._open_jobs():
            self._close(job, self._last_failures(status, signals) if job is last else [])

    def _open_jobs(self) -> list[Job]:
        return [job for job in self.jobs if not job.is_closed]

    def _new_job(self, world_size: int) -> Job:
        self.jobs.append(Job(self._out, self._command, world_size, self._alarm))
        return self.jobs[-1]

    def _files(self, suffix: str) -> list[Path]:
        return [path for folder in self._node.folders() for path in folder.glob(f"*{suffix}")]

    def _read(self) -> None:
        for path in sorted(self._files(spool.SUFFIX), key=_changed):
            process = self._processes.get(path) or self._processes.setdefault(path, Process(path))
            notes = self._notes.setdefault(process, [])
            for note in () if process.end else process.read():
                notes.append(note)
                if note.is_urgent:
                    self._say(self._hide(f"{note.text} Training goes on."))
            if process.start and process not in self._job_of:
                fitting = (job for job in self._open_jobs()[::-1] if job.ranks.take(process))
                job = next(fitting, None) or self._new_job(process.start.world_size)
                job.ranks.take(process)
                self._job_of[process] = job
            while notes and process.has_trained and not self._job_of[process].is_closed:
                self._job_of[process].note(notes.pop(0).text)

    def _close(self, job: Job, more: list[Failure]) -> None:
        """`more` are the command's own failures, which only its last job has."""
        processes = job.ranks.processes.values()
        failures = _failures(processes)
        silent = [process.rank for process in processes if not process.end]
        if silent and job is not self.jobs[-1] and not failures:
            more = [Failure("killed", "the process was killed", 0, None, silent[0])]
        elif silent and not (failures or more):
            job.note(
                "A process left without Python's exit handlers, so its last steps may be lost."
            )
        is_from_outside = more and more[0].rank is None and more[0].cause == "killed"
        if job.has_trained or job is self.jobs[-1]:
            job.close(
                more[:1] if is_from_outside and not failures else deaths.telling(failures + more)
            )

    def _last_failures(self, status: int, signals: Sequence[int]) -> list[Failure]:
        if self.stopped_by:
            text = f"GuardError: truetally run --stop ended the job at its {self.stopped_by.kind}"
            return [Failure("traceback", text, 0)]
        if not status:
            return []
        ending = [number for number in signals if number not in (signal.SIGUSR1, signal.SIGUSR2)]
        if ending:
            return [deaths.of_status(-ending[0])]
        untrained = [p for p in self._processes.values() if not p.has_trained]
        paths = sorted(self._files(spool.ERROR), key=_changed)
        tracebacks = [deaths.in_traceback(path.read_text(errors="replace")) for path in paths]
        return [*_failures(untrained), *tracebacks, deaths.of_status(status)]

    def _alarm(self, finding: Finding) -> None:
        self._say(self._hide(str(finding)))
        is_fatal = finding.severity == "error" or finding.kind == "stalled"
        if self._stops and is_fatal and not self.stopped_by and self._node.statuses() is None:
            self.stopped_by = finding
            self._say("stopping the job, as --stop asks")
            self._node.give_order(STOP)

    def _mind_stalls(self) -> None:
        now, live = time.monotonic(), [p for p in self._processes.values() if p.may_hang]
        idle, progress = now - self._since, [(p.path, p.beat.events) for p in live]
        # One process that has done nothing yet may be preparing its data.
        is_at_work = any(p.beat.events or p.beat.world_size > 1 for p in live)
        if progress != self._progress or not is_at_work:
            if self._step > 1:  # compiling is no usual pause
                self._longest = max(self._longest, idle)
            self._step = max((process.beat.step for process in live), default=0)
            if live and self._stall and not self.stopped_by:
                self._go_on()
            self._progress, self._since, self._asked = progress, now, 0.0
        elif not self._stall and is_a_stall(idle, self._stall_after, self._longest):
            world_size = max(process.beat.world_size for process in live)
            ranks = [process for process in live if process.beat.world_size == world_size]
            if not self._asked:
                self._asked = now
                self._node.give_order(f"stacks {now}")
            if all(process.beat.stack for process in ranks) or now - self._asked > _ANSWER_SECONDS:
                self._tell_of_a_stall(sorted(ranks, key=lambda p: p.beat.step), world_size, idle)

    def _tell_of_a_stall(self, ranks: list[Process], world_size: int, idle: float) -> None:
        places: dict[int, Place | None] = dict.fromkeys(range(world_size))
        for process in ranks:
            stack = process.stack()
            places[process.rank] = place_of(stack, process.beat.collectives) if stack else None
        finding = stalled(places, idle, ranks[-1].beat.step)
        job = self._job_of.get(ranks[-1]) or (self._open_jobs() or [self._new_job(world_size)])[-1]
        job.advance(to_the_end=job.has_trained)
        job.log.note_finding(finding)
        self._stall = job, finding
        self._alarm(finding)

    def _go_on(self) -> None:
        if self._stall:
            (job, finding), self._stall = self._stall, None
            job.log.note_finding(went_on(finding, time.monotonic() - self._since))


def _failures(processes: Iterable[Process]) -> list[Failure]:
    """Return what has ended these processes, the earliest first."""
    return [
        deaths.in_traceback(p.end.traceback, p.rank if p.beat.world_size > 1 else None)
        for p in sorted(processes, key=lambda process: _changed(process.path))
        if p.end and p.end.traceback
    ]


def _changed(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0
