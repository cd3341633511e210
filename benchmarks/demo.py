"""The demo's gain, time and memory: one line of JSON for each seed."""

import argparse
import json

from measured_run import measured_run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", default="0,1,2")
    arguments = parser.parse_args()
    for seed in arguments.seeds.split(","):
        result = measured_run(["demo", f"seed={seed}", *arguments.overrides])
        print(json.dumps({"seed": int(seed), **result}), flush=True)
