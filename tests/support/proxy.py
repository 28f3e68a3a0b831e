"""A TCP proxy on loopback that cuts, stalls or damages one connection when it is told to."""

import collections
import contextlib
import socket
import threading

OUTSIDE, INSIDE = "127.0.0.2", "127.0.0.1"


class Proxy:
    """Takes connections to a port of OUTSIDE, and leads them to that port of INSIDE."""

    def __init__(self, port):
        self.port, self.bytes_out = port, 0
        self._listener = socket.create_server((OUTSIDE, port))
        self._armed = collections.deque()
        self._sockets = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def arm(self, fault, where=0.5, outward=True, least=1):
        """Strikes the next chunk of `least` bytes, that far into it. Returns an event that is set once it has."""
        struck = threading.Event()
        self._armed.append((fault, where, outward, least, struck))
        return struck

    def disarm(self):
        self._armed.clear()

    def close(self):
        self._end(self._listener, *list(self._sockets))

    def _end(self, *sockets):
        for one in sockets:
            self._sockets.discard(one)
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                outer = self._listener.accept()[0]
                try:
                    inner = socket.create_connection((INSIDE, self.port))
                except OSError:
                    outer.close()
                    continue
                for one in (outer, inner):  # before any pump starts, since a pump may close both sockets at once
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.update((outer, inner))
                for source, target in ((outer, inner), (inner, outer)):
                    threading.Thread(target=self._pump, args=(source, target, source is inner), daemon=True).start()

    def _strike(self, outward, size):
        with contextlib.suppress(IndexError):
            if self._armed[0][2] == outward and size >= self._armed[0][3]:
                return self._armed.popleft()
        return None

    def _pump(self, source, target, outward):
        stalled = False
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                self.bytes_out += len(data) * outward
                if stalled:
                    continue
                if (armed := self._strike(outward, len(data))) is not None:
                    fault, where, *_, struck = armed
                    bit = int(where * len(data) * 8)
                    struck.set()
                    if fault == "flip":
                        data[bit // 8] ^= 1 << bit % 8
                    else:
                        target.sendall(data[: bit // 8])
                        if fault == "cut":
                            break
                        stalled = True
                        continue
                target.sendall(data)
        self._end(source, target)
