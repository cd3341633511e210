"""`reprise gc`: removes the pools that this workspace's runs have left behind, and the large files of old runs."""

from argparse import Namespace
from pathlib import Path

from reprise.artifacts.files.disk import amount, release_reserve_if_full
from reprise.artifacts.recipe.schema import Retention
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.pools.backends import collect_pools, require_pool_settings
from reprise.flows.cli.outcome import Outcome
from reprise.flows.recipe_files import SITE_ONLY, read_recipe
from reprise.flows.runtime.pruning import Pruning


def gc(arguments: Namespace) -> Outcome:
    workspace, is_dry = Workspace.from_environment(), arguments.dry_run
    recipe = read_recipe(arguments.recipe or SITE_ONLY, arguments.overrides, Path.cwd())
    require_pool_settings(recipe.pool)
    release_reserve_if_full(workspace.root)  # MLflow names the champions, and needs room to start
    # Only an override may shorten the site's retention. A recipe may have been named just for its pool.
    overrides = [each for each in arguments.overrides if each.startswith("retention")]
    given, site = recipe.retention, read_recipe(SITE_ONLY, overrides, Path.cwd()).retention
    rule = Retention(runs=max(given.runs, site.runs), days=max(given.days, site.days))
    files = Pruning(workspace, rule, bool(overrides), is_dry)
    pools = collect_pools(workspace, recipe.pool, is_dry)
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
