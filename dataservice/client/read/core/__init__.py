"""The client's decisions about reading one stream. Nothing here has a clock, a socket or a lock.

Theory of operation
-------------------

A `StreamReader` reads one stream from all of a job's workers. It takes events, such as a frame, an error, a change
among the workers, or a tick with the current time. It answers by appending commands (`commands.py`) to a list, which
its driver carries out. `take` gives the next chunk of elements.

A *session* is one reading of the stream from some split on. The reader subscribes to the session on every worker. Each
worker then leases splits and sends their frames, in any order. The reader takes frames in the order of their splits,
and acks each, which frees room in that worker's budget.

A split is a pure function of its address, so **there is one remedy for every loss**: end the session, and begin a new
one at the lowest split that is missing. That covers a lost worker, connection, lease or frame, and a restarted
dispatcher.

    JOINING ----the dispatcher names a session----> CONNECTING ----a worker is connected----> READING
       ^                                                ^                                        |
       +---------- a loss, in a shared read ------------+----------- a loss, in a sole read -----+

A sole read starts in CONNECTING, since it makes up its session's number. Any state leads to CLOSED.

A *policy* says which splits this client wants, and turns their frames into chunks:

- `SolePolicy`: every split, in a session of its own.
- `RoundRobinPolicy`: the counts of every split and one rank's elements, in a session that the ranks share.
- `ClaimPolicy`: only the splits that it has claimed from the dispatcher, in a shared session.
"""
