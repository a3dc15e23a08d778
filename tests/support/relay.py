"""A loopback relay in front of a test's own Redis, which can go wrong as a network does."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        self._sockets = []
        self._frozen = set()
        self.cut_answer = None  # bytes: the next answer that holds them is lost, with its link
        self.cut_answer_to = None  # the same for the answer to a command that holds them
        self.held_back = None  # bytes: commands that hold them wait for `let_through`
        self.let_through = threading.Event()
        self.cuts = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def freeze(self):
        """The present links stay open and carry nothing more. New ones work."""
        self._frozen.update(self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                doomed = threading.Event()
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pump, args=(*ends, doomed), daemon=True).start()

    def _pump(self, source, sink, to_redis, doomed):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 20)) and source not in self._frozen:
                if to_redis and self.held_back and self.held_back in data:
                    self.let_through.wait()
                elif to_redis and self.cut_answer_to and self.cut_answer_to in data:
                    self.cut_answer_to = None
                    doomed.set()
                elif not to_redis and self.cut_answer and self.cut_answer in data:
                    self.cut_answer = None
                    doomed.set()
                if doomed.is_set() and not to_redis:
                    self.cuts += 1
                    break
                sink.sendall(data)
        if source not in self._frozen:
            _shut(sink)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.let_through.set()
        for each in (self._listener, *self._sockets):
            _shut(each)
            each.close()


def _shut(link):
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
