"""Asking which disk, on both consoles at once."""

from .. import console
from ..disks import Disk
from . import choice
from .choice import Target


class Dialogue:
    def __init__(self) -> None:
        self.consoles = console.open_all(echoes=True)

    def say(self, line: str = "") -> None:
        print(line, flush=True)
        for each in self.consoles:
            each.write(console.printable(line) + "\n")

    def ask(self, question: str) -> str:
        self.say(question)
        try:
            return (console.read_line(self.consoles) or "").lower()
        except EOFError:
            console.close_all(self.consoles)
            self.consoles = console.open_all(echoes=True)
            return ""


def ask_for_target(dialogue: Dialogue, candidates: list[Disk]) -> Target | None:
    """None means that the operator wants to look again."""
    dialogue.say()
    numbered = {str(number): disk for number, disk in enumerate(candidates, start=1)}
    for number, disk in numbered.items():
        dialogue.say(f"  {number}  {disk.describe()}: {choice.contents(disk)}")
    chosen = numbered.get(
        dialogue.ask("Type the number of the disk to install on, or press Enter to look again.")
    )
    if chosen is None:
        return None
    if choice.can_keep_data(chosen):
        dialogue.say(f"Type keep to replace the system on {chosen.path} and keep its data.")
    answer = dialogue.ask(f"Type erase to lose all that is on {chosen.describe()}.")
    if answer == "keep" and choice.can_keep_data(chosen):
        return Target(chosen, keeps_data=True)
    return Target(chosen, keeps_data=False) if answer == "erase" else None
