"""Reading the messages of `kvactors chat`. In a terminal, a paste of many lines is one of them."""

import os
import sys
from collections.abc import Callable


def line_reader(is_command: Callable[[str], bool]) -> Callable[[str], str]:
    """Returns a function that shows a prompt and reads a message, and raises as `input` does."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return input
    # Only here, as it would slow every command's start.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    # Only menus need the cursor's position, and a terminal that does not report it would get a warning.
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        """Handles Enter. In a terminal that brackets no paste, a paste shows as keys already waiting."""
        event.key_processor.feed_multiple(event.app.input.read_keys())
        if event.key_processor.input_queue and not is_command(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return PromptSession[str](key_bindings=keys, enable_suspend=True).prompt
