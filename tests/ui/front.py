"""A stand-in for the page: it keeps a picture up to date from a widget's messages, and sends commands."""

import json
import threading
import time

from kvactors._threads import run_blocking


def until(condition):
    """The first true value of `condition`. Only a failure waits long."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.005)
    return value


def apply_steps(picture, steps):
    for verb, (*path, key), *arguments in steps:
        parent = picture
        for name in path:
            parent = parent[name]
        if verb == "set":
            parent[key] = arguments[0]
        elif verb == "drop":
            del parent[key]
        elif verb == "append":
            parent[key] += arguments[0]
        else:
            parent[key] = parent[key][: arguments[0]] + arguments[1]


def over_the_wire(value):
    return json.loads(json.dumps(value, allow_nan=False))


def ui_threads():
    return [thread for thread in threading.enumerate() if thread.name == "kvactors-ui"]


class Front:
    def __init__(self, view, *, sync=True):
        self.view, self.messages = view, []
        self._comm, self._lock = view.comm, threading.Lock()
        self._version, self._picture = 0, None
        view.comm.send = self._receive
        if sync:
            self.send("sync")
            until(lambda: self._picture)

    @property
    def picture(self):
        with self._lock:
            return over_the_wire(self._picture)

    @property
    def chat(self):
        return self.picture["chat"]

    def send(self, name, /, **fields):
        data = {"method": "custom", "content": {"do": name, **fields}}
        self._comm.handle_msg({"content": {"data": data}, "buffers": []})

    def click(self, name, **fields):
        """A command on the conversation as the picture has it."""
        chat = self.chat
        self.send(name, **{"branch": chat["branch"], "revision": chat["revision"]} | fields)

    def settled(self, chat, condition=lambda: True):
        """The picture of `chat`, once `condition` holds and the picture has caught up."""

        def current():
            if not condition():
                return None
            if not chat.closed:
                run_blocking(chat.aio.set_options())  # Answered after all that is in the mailbox.
            shown, stats = self.chat, chat.stats()
            wanted = {"name": chat.name, "revision": chat.revision, "kv": stats.kv_length, "busy": False}
            caught_up = shown and wanted.items() <= shown.items() and shown["state"] == stats.state
            return caught_up and chat.revision == wanted["revision"] and shown

        return until(current)

    def error(self):
        """Wait for an error, and dismiss it."""
        text = until(lambda: self.picture["error"])
        self.send("dismiss")
        until(lambda: self.picture["error"] is None)
        return text

    def _receive(self, data, buffers=None):
        data = over_the_wire(data)
        with self._lock:
            self.messages.append(over_the_wire(data))
            if data["method"] == "update":
                self._version, self._picture = data["state"]["_keyframe"]
            elif data["content"]["version"] == self._version + 1:
                self._version += 1
                apply_steps(self._picture, data["content"]["steps"])
