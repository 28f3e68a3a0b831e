"""The worker: a supervisor that never runs user code, and the executors that do."""
