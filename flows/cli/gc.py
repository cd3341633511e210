"""`gc`: removes the pools that this workspace's runs have left behind, and the heavy files of old runs."""

from argparse import Namespace
from pathlib import Path

from reprise.artifacts.files.disk import amount, release_reserve_if_full
from reprise.artifacts.recipe.schema import Recipe, Retention
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.pools.checks import require_settings
from reprise.engines.pools.kuberay.namespace import Access
from reprise.engines.pools.leftovers import Sweep
from reprise.flows.cli.outcome import Outcome
from reprise.flows.recipe_files import SHIPPED, read_recipe
from reprise.flows.runtime.pruning import Pruning


def gc(arguments: Namespace) -> Outcome:
    recipe, workspace, is_dry = (
        _recipe(arguments.recipe, arguments.overrides),
        Workspace.from_environment(),
        arguments.dry_run,
    )
    require_settings(recipe.pool)
    release_reserve_if_full(workspace.root)  # MLflow names the champions, and needs room to start
    words = (arguments.recipe or "", *arguments.overrides)
    overruling = [word for word in words if word.startswith("retention") and "=" in word]
    # A recipe that is named for its pool must not put the defaults in place of the site's longer rule.
    given, site = recipe.retention, _recipe(None, overruling).retention
    rule = Retention(runs=max(given.runs, site.runs), days=max(given.days, site.days))
    pools, files = Sweep(workspace, is_dry), Pruning(workspace, rule, bool(overruling), is_dry)
    pools.run([Access.of(recipe.pool.kubernetes)] if recipe.pool.kind == "kuberay" else [])
    files.run()

    verb, freed = "Would remove" if is_dry else "Removed", pools.freed_bytes + files.freed_bytes
    lines = [f"{verb} the {pool['kind']} pool {pool['name']}." for pool in pools.removed]
    lines += [f"{verb} {each['name']}" for each in files.removed]
    lines = lines or ["Nothing is due for removal."]
    kept, problems = pools.kept + files.kept, pools.problems + files.problems
    lines += [f"Kept {each['name']}: {each['reason']}." for each in kept]
    if freed:
        lines.append(f"{'That would free' if is_dry else 'Freed'} {amount(freed)}.")
    data = {"freed_bytes": freed, "removed": pools.removed + files.removed, "kept": kept, "problems": problems}
    return Outcome(data | {"dry_run": is_dry}, "\n".join(lines), "\n".join(problems), 1 if problems else 0)


def _recipe(name: str | None, overrides: list[str]) -> Recipe:
    if name is not None and "=" in name and not Path(name).is_file():
        overrides, name = [name, *overrides], None
    return read_recipe(name or str(SHIPPED / "parts" / "site-only.yaml"), overrides, Path.cwd())
