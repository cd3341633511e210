"""Scores one model on GSM8K rows with Reprise and with lm-evaluation-harness, and lists each row where they differ.

The harness runs on transformers, in an environment of its own, with its own prompts, tokens and grading.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from uv import find_uv_bin

from reprise.artifacts.files.documents import read_table
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.images.sources import uv_environment
from reprise.engines.images.spec import environment_spec

MODEL, NEW_TOKENS, FILTER = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, "flexible-extract"


def write_task(data: Path, folder: Path) -> Path:
    """The harness's own GSM8K task, on a local file, with the bare question as its prompt."""
    task = yaml.safe_load((files("lm_eval") / "tasks/gsm8k/gsm8k.yaml").read_text())
    task |= {"task": "local", "tag": [], "dataset_path": "json", "dataset_name": None, "num_fewshot": 0}
    task |= {"dataset_kwargs": {"data_files": {"test": str(data.absolute())}}, "doc_to_text": "{{question}}"}
    task |= {"training_split": None, "fewshot_split": None}
    task["generation_kwargs"] |= {"until": [], "max_gen_toks": NEW_TOKENS}
    (folder / "task").mkdir()
    (file := folder / "task/local.yaml").write_text(yaml.safe_dump(task))
    return file


def harness(task: Path, rows: int, folder: Path) -> list[dict[str, Any]]:
    uv, python, variables = find_uv_bin(), folder / "env/bin/python", uv_environment(os.environ)
    torch = f"torch=={environment_spec(Pool(), Image()).versions['torch']}"
    packages = [f"lm-eval[hf]=={version('lm_eval')}", f"transformers=={version('transformers')}", torch]
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder / "env"], check=True, env=variables)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, *packages], check=True, env=variables)
    flags = {"model_args": f"pretrained={MODEL},dtype=float32", "device": "cpu", "batch_size": 20, "limit": rows}
    flags |= {"tasks": "local", "include_path": task.parent, "output_path": folder / "out"}
    command = [python, "-m", "lm_eval", "run", *(f"--{name}={value}" for name, value in flags.items())]
    quiet = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(
        [*command, "--log_samples", "--apply_chat_template"], check=True, stdout=sys.stderr, env=os.environ | quiet
    )
    (log,) = (folder / "out").rglob("samples_*.jsonl")
    logged = [row for row in map(json.loads, log.read_text().splitlines()) if row["filter"] == FILTER]
    return [
        {
            "prompt": row["arguments"]["gen_args_0"]["arg_0"],
            "response": row["resps"][0][0],
            "reward": row["exact_match"],
            "final_answer": row["filtered_resps"][0],
        }
        for row in sorted(logged, key=lambda row: row["doc_id"])
    ]


def reprise(data: Path, task: Path, rows: int) -> dict[str, list[dict[str, Any]]]:
    guard = {"task": str(task), "name": "guard", "limit": rows, "metric": f"exact_match,{FILTER}"}
    settings = [f"eval.sets.0.{each}" for each in (f"limit={rows}", "name=set")] + [f"eval.lm_eval=[{guard}]"]
    settings += ["model.precision=float32", f"eval.max_new_tokens={NEW_TOKENS}"]
    command = [Path(sys.executable).with_name("reprise"), "eval", MODEL, "--set", data, *settings, "--json"]
    run = json.loads(subprocess.check_output(command))
    folder = Workspace.from_environment().runs / run["run"] / "evaluate" / run["stages"]["evaluate"]["fingerprint"]
    return {score["name"]: read_table(folder / score["answers"]).to_pylist() for score in run["eval"]}


def compare(name: str, ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> dict[str, float]:
    pairs = list(zip(ours, theirs, strict=True))
    for number, (our, their) in enumerate(pairs, 1):
        if differing := [key for key in ("prompt", "response", "reward") if our[key] != their[key]]:
            print(f"{name}, row {number}: {', '.join(differing)}; the right answer is {our['answer'][-20:]!r}")
            for side, row in [("ours", our), ("theirs", their)]:
                print(f"  {side}: {row['reward']} for {row['final_answer']!r} in ...{row['response'][-200:]!r}")
    same = {f"same_{key}": sum(our[key] == their[key] for our, their in pairs) for key in ("prompt", "response")}
    return {"right": sum(row["reward"] for row in ours), **same}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--rows", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        task = write_task(arguments.gsm8k, Path(folder))
        theirs = harness(task, arguments.rows, Path(folder))
        ours = reprise(arguments.gsm8k, task, arguments.rows)
    compared = {name: compare(name, rows, theirs) for name, rows in ours.items()}
    print(json.dumps({"rows": len(theirs), "harness": {"right": sum(row["reward"] for row in theirs)}, **compared}))


if __name__ == "__main__":
    main()
