"""Connections to the dispatcher and to workers, and the typed clients on top of them."""

import os

# Otherwise gRPC prints a line of its own whenever the program forks or a server goes away.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
