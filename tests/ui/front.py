"""A stand-in for the page: it keeps a picture up to date from a widget's messages, and sends commands."""

import itertools
import json
import threading
import time

from kvactors._base.threads import run_blocking

_CALL = {"id": "abc123def", "type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
TOOL_EXCHANGE = [
    {"role": "user", "content": "When is high water?"},
    {"role": "assistant", "content": "", "reasoning_content": "I need the table.", "tool_calls": [_CALL]},
    {"role": "tool", "content": '{"high": "06:12"}', "tool_call_id": "abc123def"},
]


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
        self._version, self._picture, self._tickets = 0, None, itertools.count()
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
        """Returns the command's ticket."""
        ticket = str(next(self._tickets))
        data = {"method": "custom", "content": {"do": name, "ticket": ticket, **fields}}
        self._comm.handle_msg({"content": {"data": data}, "buffers": []})
        return ticket

    def click(self, name, **fields):
        """A command on the conversation as the picture has it."""
        chat = self.chat
        return self.send(name, **{"branch": chat["branch"], "revision": chat["revision"]} | fields)

    def succeeds(self, ticket):
        until(lambda: self.picture["tickets"].get(ticket) in ("done", "failed"))
        return self.picture["tickets"][ticket] == "done"

    def do(self, name, **fields):
        """Click, wait until that is done, and return the picture of the conversation on show."""
        assert self.succeeds(self.click(name, **fields)), self.picture["error"]
        return self.chat

    def settled(self, chat, condition=lambda: True):
        """The picture of `chat`, once `condition` holds and the picture has caught up."""

        def current():
            if not condition():
                return None
            if not chat.closed:
                run_blocking(chat.aio.set_options())  # Answered after all that is in the mailbox.
            shown, stats = self.chat, chat.stats()
            wanted = {
                "name": chat.name,
                "revision": chat.revision,
                "kv": 0 if chat.closed else stats.kv_length,
                "busy": False,
            }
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
