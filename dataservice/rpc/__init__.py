"""Connections to the dispatcher and to workers, and the typed clients on top of them."""

import os

from dataservice.rpc import forks  # noqa: F401  # before anything imports gRPC

# Otherwise gRPC prints a line of its own whenever the program forks or a server goes away.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
