"""dataservice snapshot"""

import datetime
import shutil
import time
from collections.abc import Callable

from dataservice.client.fill import Progress, fill_snapshots
from dataservice.command import service, target
from dataservice.command.terminal import is_terminal, rate, tame

_BAR_SECONDS = 0.1
_LINE_SECONDS = 10.0
_BAR_WIDTH = 24


class ProgressBar:
    """One line that is drawn again on a terminal, and elsewhere a plain line now and then."""

    def __init__(self, on_terminal: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._on_terminal = on_terminal
        self._clock = clock
        self._latest: Progress | None = None
        self._began = self._shown_at = 0.0

    def update(self, progress: Progress) -> None:
        now = self._clock()
        if self._latest is None or progress.folder != self._latest.folder:
            self.finish()
            print(f"filling {tame(progress.folder)}", flush=True)
            self._began = self._shown_at = now
        self._latest = progress
        if now - self._shown_at >= (_BAR_SECONDS if self._on_terminal else _LINE_SECONDS):
            self._show(progress, now)

    def finish(self) -> None:
        """Leaves the latest figures on a line of their own."""
        if self._latest is not None:
            self._show(self._latest, self._clock())
            print(end="\n" if self._on_terminal else "", flush=True)
        self._latest = None

    def _show(self, progress: Progress, now: float) -> None:
        self._shown_at = now
        (_, stored, total) = progress
        speed = stored / (now - self._began) if now > self._began else 0
        text = f"{stored:,} of {total:,} elements ({100 * stored // total}%)" if total else f"{stored:,} elements"
        text += f", {rate(speed)}/s"
        if total and speed and stored < total:
            text += f", {datetime.timedelta(seconds=min(round((total - stored) / speed), 10**9))} left"
        if not self._on_terminal:
            print(text, flush=True)
            return
        bar = f"[{'#' * (_BAR_WIDTH * stored // total):.<{_BAR_WIDTH}}] " if total else ""
        print(f"\r{(bar + text)[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", flush=True)


def main() -> None:
    parser = target.parser(
        "snapshot",
        "Computes what is missing of each .snapshot(path) in a dataset, on workers, and runs no step after them. "
        "If it is interrupted, what is stored stays, and the next run goes on from there.",
    )
    options = service.parse(parser)
    bar = ProgressBar(is_terminal())
    dataset = target.load(options.dataset)
    try:
        filled = fill_snapshots(
            dataset, options.dispatcher, executors=options.executors, timeout=options.timeout, progress=bar.update
        )
    finally:
        bar.finish()
    for snapshot in filled:
        print(f"finished {tame(snapshot.folder)}")
