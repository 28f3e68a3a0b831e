"""Connections to the dispatcher and to workers, and the typed clients on top of them."""
