"""The worker's decisions: leases, budgets, frames and loans. Nothing here touches a file, a process or a socket.

Theory of operation
-------------------

`Supervisor` is the only entry. Each of its public methods is an event, such as a reader's request, the dispatcher's
answer, or the end of a run. An event changes the state and appends commands (`commands.py`) to a queue. The shell
(`worker/shell.py`) delivers events under one lock, and carries out the commands after it has released that lock.

**Commands are carried out in the order of the queue.** The core relies on that. For example, the command that frees a
slot's memory comes before the command that has an executor fill the slot again.

A split goes through these states. Each state is a collection of its `LeasedStream`:

    leased (queue) --a run starts--> running --the run ends--> held --the reader's ack--> dropped

A *task* is one job on this worker. A *session* is one reading of a stream of that job. The session decides when to ask
for a lease, and how many splits its budget lets start. A *pool* holds the task's executors, and decides which session
each serves next. Each run fills one *slot* of the task's memory file with one *frame*. `slots.py` says when a slot may
be used again, and `readers.py` lends slots to readers on this host.
"""
