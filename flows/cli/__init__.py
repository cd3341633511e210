"""The command line. It imports next to nothing until it knows the command, so `--help` is instant."""

import argparse
import gc
import importlib
import io
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import NoReturn

from reprise.artifacts.errors import InputError, RepriseError
from reprise.flows.cli.outcome import INTERRUPTED, Outcome
from reprise.tasks.base.retry import no_more_waiting

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A program that has started this one may pass on the Ctrl-C that both have got.
_ECHO_SECONDS = 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="reprise", description="Retrain a language model, by supervised and reinforcement learning.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument("--json", action="store_true", help="print the result as one JSON object")
        added.set_defaults(module=module)
        return added

    init = command("init", "first_recipe", "write a first recipe, for your data and this machine's devices")
    imported = command(
        "import", "first_recipe", "write a recipe from an RL or SFT script of slime, Relax, vime or verl"
    )
    run = command("run", "runs", "run the whole pipeline, here")
    retry = command("retry", "runs", "continue a run, and reuse its finished stages")
    rehearse = command("rehearse", "rehearse", "run a recipe on this machine's CPU, with a tiny twin of its model")
    status = command("status", "status", "show one run, or list them all")
    scale = command("scale", "status", "change the number of generator replicas while a run trains")
    convert = command("convert", "convert", "turn a Hugging Face model into a Megatron checkpoint, or back")
    command("up", "services", "start Prefect, MLflow and a worker, and register the deployments")
    deploy = command("deploy", "services", "as `up`, with a deployment for one recipe")
    command("down", "services", "stop what `up` started")
    doctor = command("doctor", "doctor", "check this machine's devices, engines and collectives")
    plan = command("plan", "plan", "show who sits on which device, and whether the memory suffices")
    image = command("image", "cluster", "print a recipe's Containerfile, or build and push its image")
    pool = command("pool", "cluster", "print a recipe's RayCluster manifest")
    gc = command("gc", "gc", "remove expired pools, and the weights and rollouts of old runs")
    data = command("data", "data", "read a data set as training would, and report what is wrong with it")
    grade = command("grade", "grade", "score the rows of a file that has responses and answers")
    evaluate = command("eval", "runs", "measure a model's accuracy, alone or against another")
    rollback = command("rollback", "rollback", "make the previous champion the champion again")
    serve = command("serve", "serve", "answer OpenAI's chat API with a registered model, and follow its champion")
    parity = command("parity", "parity", "tell whether two set-ups of one recipe learn alike")

    init.add_argument("data", metavar="DATA", nargs="?", help="a file, folder, glob or hub name (default: a file here)")
    init.add_argument("--eval", metavar="DATA", help="the held-out set (default: one beside DATA, or a part of it)")
    init.add_argument("--validation", metavar="DATA", help="scored during training (default: as for --eval)")
    init.add_argument("--model", metavar="MODEL", help="a model's folder or hub name (default: suits the devices)")
    init.add_argument("--output", "-o", metavar="FILE", default="recipe.yaml", help="default: recipe.yaml")
    imported.set_defaults(command="import_script")
    imported.add_argument("script", metavar="SCRIPT", help="it is read, and never run")
    imported.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="a variable of the script's")
    imported.add_argument("--output", "-o", metavar="FILE", help="default: the script's name, with .yaml")
    for each in (init, imported):
        each.add_argument("--force", action="store_true", help="replace FILE if it exists")
    retry.add_argument("run", metavar="RUN", help="the run's id, or the start of it")
    retry.add_argument("--from", dest="from_stage", metavar="STAGE", help="redo this stage and the later ones")
    status.add_argument("run", metavar="RUN", nargs="?", help="the run's id, or the start of it")
    scale.add_argument("run", metavar="RUN", help="the run's id, or the start of it")
    scale.add_argument("replicas", metavar="N", type=int, help="how many replicas it is to have")
    convert.add_argument("source", metavar="SRC", help="a model's folder or hub name, or a checkpoint's folder")
    convert.add_argument("target", metavar="DST", help="a new folder")
    convert.add_argument("--to", required=True, choices=["megatron", "hf"], help="what DST becomes")
    for key in ("tensor", "pipeline", "expert"):
        convert.add_argument(f"--{key}", type=int, default=1, metavar="N", help=f"{key}-parallel ranks to write for")
    deploy.add_argument("--name", help="the deployment's name (default: the recipe's)")
    deploy.add_argument("--cron", metavar="SCHEDULE", help="when it runs by itself, such as '0 22 * * FRI'")
    deploy.add_argument(
        "--timezone", "--tz", metavar="ZONE", help="of the schedule, such as Asia/Shanghai (default: UTC)"
    )
    gc.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")
    for each in (rollback, serve):
        each.add_argument("name", metavar="NAME", nargs="?", help="the registered model, if there are several")
    serve.add_argument("--version", type=int, metavar="N", help="this version, and not the champion")
    serve.add_argument("--port", type=int, default=8000, metavar="P", help="default: 8000; 0 takes any free one")
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1; off loopback, set REPRISE_SERVE_KEY")
    rollback.add_argument("--to", type=int, metavar="VERSION", help="this version instead")
    parity.add_argument("first", metavar="RUNS", help="one set-up's runs, one for each seed, with commas between them")
    parity.add_argument("second", metavar="RUNS", help="the other's")
    parity.add_argument(
        "--margin", dest="margins", action="append", default=[], metavar="NAME=VALUE", help="such as reward=0.02"
    )
    data.add_argument("action", choices=["check"])
    data.add_argument("file", metavar="FILE", help="a data file, folder, glob or hub name, or a recipe")
    data.add_argument("--show", action="store_true", help="also print the first examples")
    data.add_argument("--model", metavar="MODEL", help="also count tokens, with this model's template")
    grade.add_argument("file", metavar="FILE", help="rows with a `response` and an `answer`")
    grade.add_argument("--reward", metavar="NAME", help="a built-in reward or `module:function` (default: math)")
    grade.add_argument("--recipe", metavar="RECIPE", help="takes the reward from this")
    evaluate.set_defaults(command="evaluate")
    evaluate.add_argument("model", metavar="MODEL", help="a model's folder or hub name")
    evaluate.add_argument("--set", dest="sets", action="append", metavar="FILE", help="a data set; may be repeated")
    evaluate.add_argument("--samples", type=int, metavar="N", help="answers to each row of those (default: 1, greedy)")
    evaluate.add_argument("--baseline", metavar="MODEL", help="compare with this one (default: the recipe's, or none)")
    evaluate.add_argument("--recipe", metavar="RECIPE", help="takes the sets, the reward and the pool from this")
    plan.add_argument("--devices", type=int, metavar="N", help="propose a layout for this many devices")
    image.add_argument("action", choices=["render", "build"])
    pool.add_argument("action", choices=["render"])
    rehearse.add_argument(
        "--keep-degrees", action="store_true", help="lower them only for want of memory, however few the cores are"
    )
    for each in (doctor, gc):
        each.add_argument("recipe", metavar="RECIPE", nargs="?", help="takes the accelerator and the pool from this")
    run.add_argument(
        "recipe", metavar="RECIPE", nargs="?", help="a YAML file, or a shipped recipe (default: recipe.yaml)"
    )
    for each in (rehearse, deploy, plan, image, pool):
        each.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped recipe such as `demo`")
    for each in (init, imported, run, retry, rehearse, deploy, plan, image, pool, doctor, gc, data, grade, evaluate):
        each.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as train.steps=20")
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    # argparse does not take up positional arguments again after a flag.
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or "overrides" not in arguments]:
        parser.error(f"unknown argument {unknown[0]}")
    if rest:
        arguments.overrides = [*arguments.overrides, *rest]
    return arguments


def _interrupt(*_: object) -> NoReturn:
    """Once only: a second Ctrl-C ends a wait, and must not cut the clean-up short."""
    first = time.monotonic()

    def again(number: int, _: object) -> None:
        if number == signal.SIGINT and time.monotonic() - first > _ECHO_SECONDS:
            no_more_waiting.set()

    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, again)
    raise KeyboardInterrupt


def _execute(argv: Sequence[str]) -> Outcome:
    try:
        arguments = _parse(argv)
        module = importlib.import_module(f"reprise.flows.cli.{arguments.module}")
        with redirect_stdout(sys.stderr):  # standard output is for the result alone
            return getattr(module, arguments.command)(arguments)
    except Exception as error:
        if not (failure := _explained(error)):
            raise
        problem = f"{failure}\nLog: {failure.log}" if failure.log else str(failure)
        return Outcome({"state": "failed", "error": problem}, "", problem, failure.exit_code)
    except KeyboardInterrupt:
        return Outcome({"state": "cancelled"}, "", "Cancelled.", INTERRUPTED)


def _explained(error: Exception) -> RepriseError | None:
    from reprise.flows.runtime.full_disk import explain_full_disk

    ours = error if isinstance(error, RepriseError) else None
    if not (problem := explain_full_disk(error)):
        return ours
    explained = RepriseError(problem, ours.log if ours else None)
    explained.exit_code = ours.exit_code if ours else explained.exit_code
    return explained


def main() -> int:
    progress = logging.getLogger("reprise")
    progress.addHandler(logging.StreamHandler(sys.stderr))
    progress.setLevel(logging.INFO)
    progress.propagate = False
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    gc.set_threshold(50_000)  # the default costs seconds while Prefect, MLflow and transformers are imported
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for stop_signal in _STOP_SIGNALS:
        if signal.getsignal(stop_signal) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop_signal, _interrupt)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may have letters that the locale lacks

    outcome = _execute(sys.argv[1:])
    if result := json.dumps(outcome.data) if "--json" in sys.argv and outcome.data else outcome.text:
        try:
            print(result, flush=True)
        except BrokenPipeError:  # as with `| head`. Python would try again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            print(f"The result could not be written to standard output: {error.strerror}.", file=sys.stderr)
            outcome = replace(outcome, exit_code=outcome.exit_code or 1)
    if outcome.problem:
        print(outcome.problem, file=sys.stderr)
    return outcome.exit_code
