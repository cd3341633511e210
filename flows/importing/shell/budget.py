"""How much work following a script may take. A few lines of bash can ask for any amount."""

from reprise.artifacts.errors import InputError

MOST_FILE_BYTES = 1_000_000
_MOST_STATEMENTS = 100_000
_MOST_CHARACTERS = 2_000_000


class OverBudget(InputError):
    """It ends the import even from inside a file or a command whose other errors are passed over."""


class Budget:
    def __init__(self) -> None:
        self._statements = self._characters = 0
        self._place = ""

    def begin_statement(self, place: str) -> None:
        self._statements, self._place = self._statements + 1, place
        if self._statements > _MOST_STATEMENTS:
            raise OverBudget(f"{place}: the script repeats too much to follow. Import a copy without that loop.")

    def spend(self, characters: int) -> None:
        """Called before they are read or made."""
        self._characters += characters
        if self._characters > _MOST_CHARACTERS:
            raise OverBudget(
                f"{self._place}: the script expands to more than {_MOST_CHARACTERS:,} characters. "
                "Import a copy without the loop or the variable that grows."
            )
