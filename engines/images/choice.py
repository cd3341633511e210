# ruff: noqa
from reprise.engines.pools.backends import provide_environment, require_buildable
