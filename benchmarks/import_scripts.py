"""What `reprise import` makes of launch scripts: python benchmarks/import_scripts.py SCRIPT... It leaves no file."""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.flows.importing.importer import import_script
from reprise.flows.recipe_files import read_recipe

STATES = ("mapped", "dropped", "unmapped")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="+", type=Path)
    parser.add_argument("--details", action="store_true", help="also each script, and the commonest gaps")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="as for `reprise import`")
    arguments = parser.parse_args()
    variables = dict(each.split("=", 1) for each in arguments.env)
    flags, recipes, gaps, start = Counter(), Counter(), Counter(), time.perf_counter()
    for script in arguments.scripts:
        try:
            imported = import_script(script, variables, [], Path.cwd())
        except InputError as error:
            recipes["refused"] += 1
            print(f"refused: {error}")
            continue
        own = Counter(status.state for status in imported.flags.values())
        flags += own
        only_warmup = list(imported.open) == ["train.optimizer.warmup_steps"]
        state = "lack only the warm-up" if only_warmup else "have keys to fill in" if imported.open else "complete"
        recipes["have values to fix" if imported.problems else state] += 1
        if not imported.open and not imported.problems:
            with tempfile.TemporaryDirectory() as folder:
                (Path(folder) / "recipe.yaml").write_text(imported.text, encoding="utf-8")
                read_recipe("recipe.yaml", [], Path(folder))  # raises if a complete recipe does not load
        gaps.update(f"unmapped {flag}" for flag, each in imported.flags.items() if each.state == "unmapped")
        gaps.update(f"open {key}: {reason[:110]}" for key, reason in imported.open.items())
        gaps.update(f"fix {problem[:110]}" for problem in imported.problems)
        if arguments.details:
            print(script.name, *(own[state] for state in STATES), *imported.open)
    for gap, count in gaps.most_common() if arguments.details else ():
        print(f"{count:4} {gap}")
    total, seconds = flags.total() or 1, (time.perf_counter() - start) / len(arguments.scripts)
    print(f"{len(arguments.scripts)} scripts, {seconds:.2f} s each: {dict(recipes)}")
    print(f"{flags.total()} flags:", ", ".join(f"{flags[state] / total:.1%} {state}" for state in STATES))


if __name__ == "__main__":
    main()
