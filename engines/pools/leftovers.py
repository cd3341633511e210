# ruff: noqa
from reprise.engines.pools.backends import release_pools
from reprise.artifacts.recipe.pool import Pool
from reprise.engines.pools.backends import collect_pools


class Sweep:
    def __init__(self, workspace, is_dry):
        self.a = workspace, is_dry

    def run(self, _):
        vars(self).update(vars(collect_pools(self.a[0], Pool(), self.a[1])))
