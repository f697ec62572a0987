"""`kvactors chat`: a conversation in the terminal."""

import contextlib
import inspect
import re
import sys
from typing import Annotated

import msgspec
import typer
from rich.text import Text

import kvactors as kv
from kvactors._base.validation import refuse_unknown
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.cli import common, flags
from kvactors.cli.common import complain, console, printable
from kvactors.cli.flags import option_value
from kvactors.cli.prompt import line_reader

_BAR_WIDTH = 20


@flags.grouped(settings=flags.server_runtime)
def chat(
    model: flags.ModelArgument = flags.DEFAULT_MODEL,
    system: flags.System = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's, else 0.7.")] = None,
    *,
    settings: SettingKeywords,
) -> None:
    """Chat with a model. Type /help inside for retrying, editing, forking and saving."""
    with kv.start(model, **settings) as rt:
        resumed, main = "main" in rt.stored(), rt.open("main", system)
        if resumed:
            unused = " --system applies only to a new one; /edit #0 changes it." if system else ""
            console.print(f"Resumed a conversation of {len(main.history)} messages.{unused}", style="dim")
        if temperature is not None:
            main.set_options(temperature=temperature)
        elif not resumed and not main.options.temperature:
            main.set_options(temperature=0.7, top_p=0.9)  # Greedy replies of small models tend to loop.
        terminal = Terminal(rt, main)
        terminal.run()
    if terminal.failed and not sys.stdin.isatty():  # Someone who types has seen the error, and gone on.
        raise typer.Exit(1)


class Terminal:
    """The chat's loop. A method `do_x` is the command /x, and its docstring is its line in /help."""

    def __init__(self, rt: kv.BlockingRuntime, current: kv.BlockingConversation) -> None:
        self.rt, self.chat, self.failed = rt, current, False
        self.commands = {
            f"/{name[3:]}": getattr(self, name) for name in vars(Terminal) if name.startswith("do_")
        }

    def run(self) -> None:
        banner = (
            f"{self.rt.model} on {self.chat.device} ({self.chat.engine}). /help lists commands; /quit leaves."
        )
        console.print(printable(banner), style="dim")
        read = line_reader(self.is_command)
        while True:
            try:
                self.handle(read(f"{self.chat.name}> ").removeprefix("\ufeff"))
            except EOFError:
                console.print()
                return
            except KeyboardInterrupt:
                console.print("\n/quit or Ctrl-D leaves.", style="dim")
            except kv.KvActorsError as error:
                self.failed = True
                complain(error)

    def is_command(self, text: str) -> bool:
        return any(word in self.commands for word in text.split(maxsplit=1)[:1])

    def handle(self, text: str) -> None:
        line = text.strip()
        if "\n" in line and not self.is_command(line):
            self.reply(text.lstrip("\n").rstrip())  # Pasted code may begin with an indent, or with //.
        elif line.startswith("/") and not line.startswith("//"):
            name, *argument = line.split(maxsplit=1)
            refuse_unknown([name], self.commands, "command")
            self.commands[name]("".join(argument))
        elif line:
            self.reply(line.removeprefix("/"))

    def reply(self, prompt: str | kv.Regenerate | kv.Edit | None) -> None:
        turn = self.chat.stream(prompt)
        with contextlib.suppress(KeyboardInterrupt), turn:
            common.show(delta.text for delta in turn)
        if not turn.replies:
            return self.status("edited")
        reply = turn.reply
        note = f"{reply.usage.cached_tokens} reused, {reply.tokens_per_second:.0f} tok/s"
        return self.status(note if reply.finish_reason == "eos" else f"{note}, {reply.finish_reason}")

    def status(self, note: str) -> None:
        """Prints a bar that shows the KV length against the context limit, and then `note`."""
        stats = self.chat.stats()
        filled = -(-stats.kv_length * _BAR_WIDTH // stats.max_context)
        rest = f"{'░' * (_BAR_WIDTH - filled)} {stats.kv_length}/{stats.max_context} {printable(note)}"
        console.print(Text.assemble(("KV ", "dim"), ("█" * filled, "cyan"), (rest, "dim")), soft_wrap=True)

    def do_retry(self, argument: str) -> None:
        """: get another reply; the last one stays as a version"""
        self.reply(kv.Regenerate())

    def do_edit(self, argument: str) -> None:
        """[#N] TEXT: send another version of your last message, or of message N"""
        index, text = _numbered(argument)
        if index is None:
            index = max(
                (i for i, each in enumerate(self.chat.history) if each["role"] == "user"), default=None
            )
        if index is None or not text:
            raise kv.InvalidRequest("Use /edit TEXT after a message of yours, or /edit #2 TEXT.")
        self.reply(kv.Edit(index, text))

    def do_version(self, argument: str) -> None:
        """[#N] [V]: list the versions of the last message that has some, or of message N; or go to V"""
        index, choice = _numbered(argument)
        if index is None:
            last_first = reversed(range(len(self.chat.history)))
            index = next((i for i in last_first if len(self.chat.alternatives(i)) > 1), None)
        if index is None:
            raise kv.InvalidRequest("No message has other versions yet. /retry and /edit make them.")
        if choice:
            numbers = [str(number + 1) for number in range(len(self.chat.alternatives(index)))]
            if choice not in numbers:
                raise kv.InvalidRequest(f"Message #{index} has versions 1 to {len(numbers)}.")
            self.chat.select(index, numbers.index(choice))
        for number, node in enumerate(self.chat.alternatives(index), 1):
            label = f"{'*' if node.selected else ' '} #{index} version {number}: "
            console.print(Text.assemble((label, "dim"), printable(node.content)))

    def do_rewind(self, argument: str) -> None:
        """[N | to N]: drop the last N exchanges (one by default), or keep the first N tokens"""
        number = argument.removeprefix("to").strip() if argument else "1"
        if not number.isdecimal() or len(number) > 18:
            raise kv.InvalidRequest("Use /rewind, /rewind 2 or /rewind to 40.")
        to, turns = (int(number), None) if argument.startswith("to") else (None, int(number))
        self.chat.ask(kv.Rewind(to=to, turns=turns, keep=True))
        self.status("rewound; /redo undoes it")

    def do_redo(self, argument: str) -> None:
        """: undo the last rewind"""
        self.chat.redo()
        self.status("restored")

    def do_continue(self, argument: str) -> None:
        """: carry on with a reply that was cut off"""
        self.reply(None)

    def do_fork(self, argument: str) -> None:
        """[NAME]: go on in a copy of this conversation"""
        parent, self.chat = self.chat, self.chat.fork(name=argument or None)
        self.status(f"forked; /switch {parent.name} goes back")

    def do_switch(self, argument: str) -> None:
        """NAME: go to another conversation"""
        names = dict.fromkeys([*(each.name for each in self.rt.conversations), *self.rt.stored()])
        refuse_unknown([argument], names, "conversation")
        self.chat = self.rt.open(argument)
        self.status(f"{len(self.chat.messages)} messages")

    def do_set(self, argument: str) -> None:
        """[OPTION VALUE]: change an option, as in /set temperature 0.7, or list them all"""
        if argument:
            name, _, text = argument.replace("=", " ", "=" in argument.split()[0]).partition(" ")
            self.chat.set_options(**{name: option_value(name, text.strip().removeprefix("= "))})
        for option, value in msgspec.structs.asdict(self.chat.options).items():
            if not argument or option == name:
                console.print(printable(f"{option} = {value!r}"), style="dim")

    def do_history(self, argument: str) -> None:
        """: show the messages, each with its number, its first token's position and its version"""
        history, spans = self.chat.history, [span for span in self.chat.spans if span.role != "raw"]
        said, starts = [(message["role"], message["content"]) for message in history], {}
        for span in reversed(spans):  # The context may lack messages, and have a summary in their place.
            if found := [index for index, each in enumerate(said) if each == (span.role, span.content)]:
                starts[found[-1]], said = span.start, said[: found[-1]]
        for index, message in enumerate(history):
            start = starts.get(index, "-")
            chosen = [node.selected for node in self.chat.alternatives(index)]
            version = f"{chosen.index(True) + 1}/{len(chosen)} " if len(chosen) > 1 else ""
            label = f"#{index:<3}{start:>5} {version}{message['role']}: "
            console.print(Text.assemble((label, "dim"), printable(message["content"])))

    def do_save(self, argument: str) -> None:
        """FILE: save this conversation with its KV"""
        self.chat.save(_file(argument, "/save"))
        self.status(f"saved to {argument}")

    def do_load(self, argument: str) -> None:
        """FILE: go on in a saved conversation"""
        previous, self.chat = self.chat, self.rt.load(_file(argument, "/load"))
        self.status(f"{len(self.chat.messages)} messages; /switch {previous.name} goes back")

    def do_help(self, argument: str) -> None:
        """: show this list"""
        for name, command in self.commands.items():
            usage, _, meaning = (inspect.getdoc(command) or "").partition(": ")
            console.print(f"{f'{name} {usage}':<22}{meaning}")
        console.print("Ctrl-C stops a reply. Alt-Enter breaks a line. //text sends /text.")

    def do_quit(self, argument: str) -> None:
        """: leave"""
        raise EOFError


def _numbered(argument: str) -> tuple[int | None, str]:
    """Splits a leading #N off `argument`, and returns N and the rest."""
    match = re.fullmatch(r"#([0-9]{1,9})(?:\s+(.*))?", argument, re.DOTALL)
    return (int(match[1]), match[2] or "") if match else (None, argument)


def _file(argument: str, command: str) -> str:
    if not argument:
        raise kv.InvalidRequest(f"Name a file, as in {command} talk.kva.")
    return argument.strip("\"'")
