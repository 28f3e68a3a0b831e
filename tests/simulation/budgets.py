"""Checks a worker's budgets against the real sizes of its frames, and not against its own estimates."""


class BudgetCheck:
    def __init__(self, core, cache_bytes):
        self._core = core
        self._cache_bytes = cache_bytes
        self._least_split_bytes = {}
        """By stage. No estimate of a split's size may be lower."""
        self._known_runs = set()

    def observe(self, count):
        if count.splits:
            stage = count.address.stage
            size = count.bytes // count.splits
            self._least_split_bytes[stage] = min(size, self._least_split_bytes.get(stage, size))

    def after_event(self):
        assert self._core._cache.bytes <= self._cache_bytes, "the cache is over its limit"
        runs = [run for executor in self._core._executors.values() for run in executor.runs]
        new_runs = [run for run in runs if run not in self._known_runs]
        self._known_runs = set(runs)
        for run in new_runs:
            if run.stream is run.session.root and run.session.budget:
                self._check_start(run, new_runs)

    def _check_start(self, run, new_runs):
        stream = run.stream
        is_needed_first = run.work.first <= min((*stream.held, *stream.running))
        if len(run.work) == 1 and (is_needed_first or run.work.is_backup):
            return
        if run.duplicate is not None:
            return
        later = {other.work.first for other in new_runs if other.stream is stream and other is not run}
        running = sum(splits for first, splits in stream.running.items() if first not in later)
        used = sum(frame.slot.size for frame in stream.held.values())
        used += running * self._least_split_bytes.get(stream.address.stage, 0)
        assert used <= run.session.budget, f"a run started with {used} bytes in a budget of {run.session.budget}"
