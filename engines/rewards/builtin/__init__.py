"""The built-in rewards: one module each, named as in `reward.name`, with one subclass of `BaseReward`.

To add one, write its module here, and add its name to `BUILT_IN` in `artifacts/recipe/sections/reward.py`.
"""
