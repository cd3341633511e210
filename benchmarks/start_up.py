"""Seconds from `reprise run` to the first token, with the engine environment built."""

import argparse
import json
from itertools import product

from measured_run import DEMOS_RL, steps_in, training_until

# The first batch is then a few first tokens, and the time at which it is whole is on record.
FIRST_TOKENS = [*DEMOS_RL, "rollout.prompts=1", "rollout.max_new_tokens=1", "eval.early_baseline=false"]
SERVERS = {"never started": [], "stopped": ["up", "down"], "running": ["up"]}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    for _, servers in product(range(parser.parse_args().repeats), SERVERS):
        run = training_until(FIRST_TOKENS, lambda events: bool(steps_in(events)), SERVERS[servers])
        times = {
            "job_started": run.events[0].time,
            "engines_ready": run.ready,
            "first_token": run.ready + run.steps[0]["seconds/wait"],
        }
        seconds = {name: round(at - run.started, 1) for name, at in times.items()}
        print(json.dumps({"servers": servers, **seconds}), flush=True)
