"""The folder of a parity comparison, where its margins are stored before any result is read."""

from collections.abc import Sequence
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.locks import locked
from reprise.artifacts.formats.parity import Margins, Terms
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.workspace import Workspace


class Comparison:
    """The same runs, in any order, give the same folder, so they cannot be judged again by other margins."""

    def __init__(self, workspace: Workspace, sides: Sequence[Sequence[str]]) -> None:
        self.id = f"parity-{digest_of(sorted(map(sorted, sides)))[:12]}"
        self.folder = workspace.root / "comparisons" / self.id
        self.lock: Path = self.folder / "lock"
        self.verdict = self.folder / "verdict.json"
        self.plot = self.folder / "parity.png"
        self.terms = self.folder / "terms.json"

    def stored_terms(self) -> Terms | None:
        return Terms.read(self.terms) if self.terms.exists() else None

    def agree_on(self, margins: Margins, recipes: Sequence[Recipe] = ()) -> Terms:
        """Stores the margins. They can be changed only while no result may have been seen under the earlier ones."""
        with locked(self.folder / "terms.lock"):
            terms = self.stored_terms()
            wanted = terms.margins.model_copy(update=margins.model_dump(exclude_unset=True)) if terms else margins
            if terms and wanted.model_dump() == terms.margins.model_dump():
                return terms
            if terms and (terms.recipes or self.verdict.exists()):
                fixed = ", ".join(f"{name}={value:g}" for name, value in terms.margins)
                raise InputError(
                    f"The margins for these runs are fixed: {fixed}. One that is chosen after the results proves "
                    "nothing. Leave the margins out, or compare new runs."
                )
            (terms := Terms(margins=wanted, recipes=tuple(recipes))).write(self.terms)
            return terms
