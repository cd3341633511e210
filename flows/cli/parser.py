"""Every command with its arguments and help texts. The manual's command reference is generated from this parser."""

import argparse
import difflib
import os
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from reprise.artifacts.errors import InputError

_WIDTH = 79
_RECIPE = "a YAML file, or the name of a shipped recipe such as `demo`"
_RUN = "the run's name, or its id or the first letters of that"
_PHASE = "a phase of the run (default: the last that has begun)"
_MODEL = "a model's folder, or its name on the Hugging Face Hub"
_NAME = "the registered model, which is the recipe's `promote.name` (default: the only one)"


class Parser(argparse.ArgumentParser):
    """The parser of `reprise`, or of one command. Bad arguments raise InputError."""

    groups: dict[str, dict[str, "Parser"]]
    """Of `reprise` only: the commands by name, under the title of their task."""
    summary: str
    examples: Sequence[str]
    exit_codes: str

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


_Add = Callable[..., Parser]


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """The result's `handler` names the command's function, as `module:function` in this package."""
    parser = build_parser()
    if argv and not argv[0].startswith("-"):
        names = [name for group in parser.groups.values() for name in group]
        if argv[0] not in names:
            guess = "".join(f" Did you mean `{each}`?" for each in difflib.get_close_matches(argv[0], names, n=1))
            raise InputError(f"There is no command `{argv[0]}`.{guess} See `reprise --help`.")
    # argparse does not take positional arguments again after a flag, so later overrides end up in `rest`.
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or "overrides" not in arguments]:
        raise InputError(f"Unknown argument {unknown[0]}. See `reprise {arguments.command} --help`.")
    if "overrides" in arguments:
        arguments.overrides = [*arguments.overrides, *rest]
    # If an optional RECIPE or DATA is left out, argparse takes the first override for it.
    first = getattr(arguments, arguments.optional) if arguments.optional else None
    if first and "=" in first and not os.path.exists(first):  # noqa: PTH110 (Path's may raise)
        setattr(arguments, arguments.optional, None)
        arguments.overrides.insert(0, first)
    return arguments


def build_parser() -> Parser:
    parser = Parser(
        prog="reprise",
        usage="reprise COMMAND [ARGUMENT ...]",
        description="Retrain a language model by supervised fine-tuning (SFT) and reinforcement\nlearning (RL).",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(
        dest="command", prog="reprise", required=True, metavar="COMMAND", help=argparse.SUPPRESS
    )
    parser.groups = {}
    parser.exit_codes = _exit_codes("a stage or a check failed")
    for title, add_commands in _TASKS.items():
        group = parser.groups[title] = {}
        add_commands(partial(_add_command, commands.add_parser, group))
        for command in group.values():
            command.add_argument("--json", action="store_true", help="print the result as one JSON object")
        parser.add_argument_group(title, "\n".join(f"{name:<9} {each.summary}" for name, each in group.items()))
    parser.epilog = f"`reprise COMMAND --help` explains a command.\n\n{textwrap.fill(parser.exit_codes, _WIDTH)}"
    return parser


def _add_command(
    add_parser: _Add,
    group: dict[str, Parser],
    name: str,
    handler: str,
    *,
    summary: str,
    description: str,
    examples: Sequence[str],
    fails: str = "the command failed",
) -> Parser:
    """`fails` says what exit code 1 means."""
    exit_codes = _exit_codes(fails)
    command = group[name] = add_parser(
        name,
        description=textwrap.fill(description, _WIDTH, break_on_hyphens=False),
        epilog="\n".join(["examples:", *(f"  {each}" for each in examples), "", textwrap.fill(exit_codes, _WIDTH)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.summary, command.examples, command.exit_codes = summary, examples, exit_codes
    command.set_defaults(handler=handler, optional=None)
    return command


def _exit_codes(fails: str) -> str:
    return f"Exit codes: 0 for success, 1 if {fails}, 2 for bad input, 130 if cancelled."


def _add_overrides(command: Parser, example: str = "train.steps=20") -> None:
    text = f"sets a recipe key, as in {example}"
    command.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help=text)


def _add_recipe(command: Parser, example: str = "train.steps=20", *, default: str = "") -> None:
    """With its overrides. It is optional if `default` says what takes its place."""
    if default:
        command.add_argument("recipe", metavar="RECIPE", nargs="?", help=f"{_RECIPE} (default: {default})")
        command.set_defaults(optional="recipe")
    else:
        command.add_argument("recipe", metavar="RECIPE", help=_RECIPE)
    _add_overrides(command, example)


def _add_labels(command: Parser, trial: str = "end after the evaluation, and register no model") -> None:
    command.add_argument("--name", help="a name, which commands take in place of the run's id")
    _add_tags(command, "a tag, to find the run by; may be repeated")
    command.add_argument("--note", metavar="TEXT", help="why the run is made")
    command.add_argument("--trial", action="store_true", help=trial)


def _add_tags(command: Parser, text: str) -> None:
    command.add_argument("--tag", dest="tags", action="append", default=[], metavar="KEY[=VALUE]", help=text)


def _write_a_recipe(add: _Add) -> None:
    init = add(
        "init",
        "first_recipe:init",
        summary="write a first recipe for your data and this machine",
        description="Writes a first recipe. It reads your data to choose the reward, SFT or RL, and the held-out "
        "sets, and looks at this machine's devices to choose the model and the layout. Your overrides are kept, and "
        "the other choices follow them. If it chooses SFT and then RL, train.steps and train.epochs are RL's.",
        examples=["reprise init tickets.csv", "reprise init train.jsonl --eval test.jsonl train.epochs=2"],
    )
    init.add_argument(
        "data",
        metavar="DATA",
        nargs="?",
        help="the training data: a file, folder, glob or Hub name (default: the data file in this folder)",
    )
    init.set_defaults(optional="data")
    _add_overrides(init, "train.epochs=2")
    init.add_argument(
        "--eval",
        metavar="DATA",
        help="the held-out set that decides on promotion (default: a test file or split beside DATA, or a part of it)",
    )
    init.add_argument(
        "--validation",
        metavar="DATA",
        help="the set that chooses the best checkpoint (default: a dev file or split beside DATA, or a part of it)",
    )
    init.add_argument("--model", metavar="MODEL", help=f"{_MODEL} (default: one that suits the devices)")
    init.add_argument(
        "--output", "-o", metavar="FILE", default="recipe.yaml", help="the file to write (default: recipe.yaml)"
    )
    init.add_argument("--force", action="store_true", help="replace FILE if it exists")

    imported = add(
        "import",
        "first_recipe:import_script",
        summary="turn a verl or slime launch script into a recipe",
        description="Writes a recipe from an RL or SFT launch script of verl, slime, Relax or vime, and reports what "
        "became of each flag. A value that cannot be known is written as FILL_IN, for you to replace.",
        examples=["reprise import run-grpo.sh --env DATA=/data/gsm8k"],
    )
    imported.add_argument("script", metavar="SCRIPT", help="a bash script. It is read, and never run")
    _add_overrides(imported, "model.path=Qwen/Qwen3-4B")
    imported.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable that the script reads, since your environment is not used; may be repeated",
    )
    imported.add_argument(
        "--output", "-o", metavar="FILE", help="the file to write (default: the script's name, with .yaml)"
    )
    imported.add_argument("--force", action="store_true", help="replace FILE if it exists")


def _check_before_training(add: _Add) -> None:
    data = add(
        "data",
        "data:data",
        summary="check a data set as training would read it",
        description="Reads a data set as training would, and reports its columns and any broken, repeated or "
        "overlong rows. Given a recipe, it checks all of that recipe's sets.",
        examples=["reprise data check tickets.csv --show", "reprise data check recipe.yaml"],
    )
    data.add_argument("action", choices=["check"], help="the only action")
    data.add_argument("file", metavar="FILE", help="a data file, folder, glob or Hub name, or a recipe")
    _add_overrides(data, "answer_column=result")
    data.add_argument("--show", action="store_true", help="also print the first examples")
    data.add_argument("--model", metavar="MODEL", help="also count tokens, with this model's chat template")

    grade = add(
        "grade",
        "grade:grade",
        summary="try a reward on a file of responses, or on a run's",
        description="Scores a file's responses with a reward, as training would. With --run, it scores that run's "
        "stored responses, and shows which groups would change their order. It needs no model.",
        examples=["reprise grade responses.jsonl --reward my_reward.py:score", "reprise grade --run 3fa85f"],
        fails="the reward failed on too many rows",
    )
    grade.add_argument(
        "file", metavar="FILE", nargs="?", help="a data file whose rows have a `response` and an `answer`"
    )
    grade.set_defaults(optional="file")
    _add_overrides(grade, "reward.last_number=never")
    grade.add_argument(
        "--reward", metavar="NAME", help="a built-in reward, or `file.py:function` (default: math, or the run's)"
    )
    grade.add_argument("--recipe", metavar="RECIPE", help="use this recipe's reward")
    grade.add_argument("--run", metavar="RUN", help="grade this run's training responses, in place of a file")
    grade.add_argument("--phase", help=_PHASE)
    grade.add_argument("--steps", metavar="FROM:TO", help="only these steps of the run")
    grade.add_argument(
        "--groups", type=int, default=500, metavar="N", help="the most groups, spread over the steps (default: 500)"
    )

    plan = add(
        "plan",
        "plan:plan",
        summary="show a recipe's placement, and whether it fits in memory",
        description="Shows which devices train and which generate, and estimates their memory and the disk space. "
        "It needs only the model's config, and no devices or data.",
        examples=["reprise plan recipe.yaml", "reprise plan demo pool.accelerator=cuda --devices 4"],
        fails="the recipe does not fit",
    )
    _add_recipe(plan, "train.parallel.tensor=2")
    plan.add_argument("--devices", type=int, metavar="N", help="propose a layout for this many devices")

    rehearse = add(
        "rehearse",
        "runs:rehearse",
        summary="dry-run a recipe on the CPU, with a tiny model",
        description="Takes a recipe through every stage on this machine's CPU, with a tiny random model of the same "
        "architecture. Use it to find mistakes before you book devices. It needs no weights.",
        examples=["reprise rehearse recipe.yaml"],
        fails="a stage failed",
    )
    _add_recipe(rehearse)
    rehearse.add_argument(
        "--keep-degrees",
        action="store_true",
        help="keep the recipe's parallel degrees as far as memory allows, even if there are few cores for them",
    )

    doctor = add(
        "doctor",
        "doctor:doctor",
        summary="check services, devices, engine versions and collectives",
        description="Checks services, devices, engine versions, storage, collectives and kernels. Without a recipe it "
        "checks this machine, and with one it checks that recipe's pool and model. It builds nothing.",
        examples=["reprise doctor", "reprise doctor recipe.yaml"],
        fails="a check failed",
    )
    _add_recipe(doctor, "pool.accelerator=cpu", default="none")
    doctor.add_argument("--services", action="store_true", help="check only the services, which takes seconds")

    check = add(
        "device-check",
        "device_check:device_check",
        summary="train small models on one device, and write a report",
        description="Qualifies this machine: it trains small random models on one device, and checks the results "
        "against transformers, with weight sync, offload, a checkpoint, memory and speed. It builds the engine "
        "environment if that is missing, and needs no network otherwise.",
        examples=["reprise device-check", "reprise device-check train.backend=fsdp rollout.backend=vllm"],
        fails="a check failed",
    )
    _add_overrides(check, "train.backend=fsdp")
    check.add_argument(
        "--report", metavar="FILE", default="device-check.txt", help="where the report goes (default: %(default)s)"
    )


def _train(add: _Add) -> None:
    run = add(
        "run",
        "runs:run",
        summary="train, evaluate, and promote the model if it is better",
        description="Runs the whole pipeline: it checks the recipe, trains, evaluates the result against the starting "
        "model, and promotes it if it is better. A run whose model is not promoted is still a success.",
        examples=["reprise run", "reprise run demo train.steps=2"],
        fails="a stage failed",
    )
    _add_recipe(run, default="recipe.yaml")
    _add_labels(run)

    status = add(
        "status",
        "status:status",
        summary="list the runs, or show one",
        description="Lists the workspace's runs, or shows one run's stages and results. It needs no server.",
        examples=["reprise status", "reprise status 3fa85f --json"],
    )
    status.add_argument("run", metavar="RUN", nargs="?", help="a run's id or its first letters (default: list all)")

    retry = add(
        "retry",
        "runs:retry",
        summary="resume a run, and reuse its finished stages",
        description="Resumes a run. Stages whose inputs are unchanged are reused, and training continues from its "
        "last checkpoint. Overrides stay with the run.",
        examples=["reprise retry 3fa85f", "reprise retry 3fa85f train.steps=200"],
        fails="a stage failed",
    )
    retry.add_argument("run", metavar="RUN", help=_RUN)
    _add_overrides(retry, "train.steps=200")
    retry.add_argument("--from", dest="from_stage", metavar="STAGE", help="run this stage and the later ones again")

    scale = add(
        "scale",
        "status:scale",
        summary="change the number of generator replicas during training",
        description="Adds or removes generator replicas while a run trains by RL. The pool must have room for them.",
        examples=["reprise scale 3fa85f 4"],
    )
    scale.add_argument("run", metavar="RUN", help=_RUN)
    scale.add_argument("replicas", metavar="N", type=int, help="the new number of replicas")


def _experiment(add: _Add) -> None:
    runs = add(
        "runs",
        "status:runs",
        summary="find runs by name, tag or state",
        description="Lists the runs that match every filter, newest first, with their scores and device-hours.",
        examples=["reprise runs --tag idea=longer --trial", "reprise runs --name 'lr-*' --days 7"],
    )
    runs.add_argument("--name", metavar="PATTERN", help="its name, with * for any text")
    _add_tags(runs, "a tag that it has; may be repeated")
    runs.add_argument("--text", help="a part of its name or note")
    runs.add_argument("--state", choices=["running", "completed", "skipped", "failed", "cancelled"], help="its state")
    runs.add_argument("--series", metavar="NAME", help="its series")
    runs.add_argument("--sweep", metavar="RUN", help="list this sweep's trials, which are otherwise left out")
    runs.add_argument("--trial", action=argparse.BooleanOptionalAction, help="only trials, or no trials")
    runs.add_argument("--promoted", action="store_true", help="only those that passed the gate")
    runs.add_argument("--days", type=float, metavar="N", help="only those of the last N days")

    compare = add(
        "compare",
        "experiments:compare",
        summary="show what differs between two runs, and what came of it",
        description="Shows how run B differs from run A in settings, data, code, model and software, and their paired "
        "results, with problems that were won and lost. One run alone is compared with the champion's.",
        examples=["reprise compare 3fa85f 9c1e07", "reprise compare 9c1e07"],
    )
    compare.add_argument("first", metavar="A", help=f"{_RUN}, or `champion`")
    compare.add_argument("second", metavar="B", nargs="?", help="another run")
    compare.add_argument(
        "--examples", type=int, default=3, metavar="N", help="problems to show of those won and lost (default: 3)"
    )

    samples = add(
        "samples",
        "experiments:samples",
        summary="read, filter and export a run's responses",
        description="Shows the responses that a run has stored, or writes them to a file. A range is FROM:TO, with "
        "both ends included, and either may be left out.",
        examples=["reprise samples 3fa85f --steps 40: --reward :0", "reprise samples 3fa85f --row 7 -o row.html"],
    )
    samples.add_argument("run", metavar="RUN", help=_RUN)
    samples.add_argument("--phase", help=_PHASE)
    samples.add_argument("--set", metavar="NAME", help="an evaluation or validation set, in place of training's")
    samples.add_argument("--steps", "--step", metavar="RANGE", help="a step, or a range of steps")
    samples.add_argument(
        "--reward", metavar="RANGE", help="a reward, or a range; write a negative one as --reward=-1:0"
    )
    samples.add_argument("--failed", action="store_true", help="only those that got no reward")
    samples.add_argument("--source", metavar="NAME", help="the row's data source")
    samples.add_argument("--label", help="the row's gold answer, in any case")
    samples.add_argument("--text", help="a part of the prompt or the response, in any case")
    samples.add_argument("--row", type=int, metavar="N", help="one prompt through training, by its row from 0")
    samples.add_argument(
        "--limit", type=int, metavar="N", help="the most responses (default: 10 shown, 2000 in a page, all in a file)"
    )
    samples.add_argument("--output", "-o", metavar="FILE", help="write them to a .jsonl, .parquet or .html file")
    samples.add_argument("--force", action="store_true", help="replace FILE if it exists")

    fork = add(
        "fork",
        "runs:fork",
        summary="go on from a run's checkpoint, with other settings",
        description="Starts a new run from a kept checkpoint of another, with its weights, its optimizer and its "
        "place in the data. The other run stays as it is.",
        examples=["reprise fork 3fa85f --step 40 train.optimizer.learning_rate=5e-7"],
        fails="a stage failed",
    )
    fork.add_argument("run", metavar="RUN", help=_RUN)
    _add_overrides(fork, "train.optimizer.learning_rate=5e-7")
    fork.add_argument("--step", type=int, metavar="N", help="the checkpoint's step (default: the newest)")
    fork.add_argument("--phase", help=_PHASE)
    _add_labels(fork)

    sweep = add(
        "sweep",
        "runs:sweep",
        summary="try many settings, and send the best through the gate",
        description="Trains a recipe with each setting of a grid, or with settings from ranges, and stops poor ones "
        "early. The best on validation is evaluated and meets the gate. Give the command again to resume it.",
        examples=["reprise sweep --over train.optimizer.learning_rate=1e-6:1e-4:log --over rollout.samples=8,16"],
        fails="no trial completed, or a stage failed",
    )
    _add_recipe(sweep, default="recipe.yaml")
    sweep.add_argument(
        "--over",
        action="append",
        default=[],
        metavar="KEY=VALUES",
        help="A,B,C for a list, or LOW:HIGH or LOW:HIGH:log for a range; may be repeated",
    )
    sweep.add_argument(
        "--seeds", default="", metavar="N,N", help="train each setting with each (default: the recipe's)"
    )
    sweep.add_argument(
        "--trials", type=int, metavar="N", help="settings to try (default: the grid, or 10 with a range)"
    )
    sweep.add_argument("--no-early-stop", action="store_true", help="train every trial to its end")
    _add_labels(sweep, trial="only evaluate the winner, and register no model")

    promote = add(
        "promote",
        "runs:promote",
        summary="send a trial run through the gate",
        description="Registers a finished trial's model, and makes it the champion if it passes the gate, as any "
        "run must. A model that is not promoted is still a success.",
        examples=["reprise promote 3fa85f"],
        fails="a stage failed",
    )
    promote.add_argument("run", metavar="RUN", help=_RUN)
    _add_overrides(promote, "promote.name=tickets")


def _use_models(add: _Add) -> None:
    evaluate = add(
        "eval",
        "runs:evaluate",
        summary="measure a model's accuracy, alone or against another",
        description="Measures a model's accuracy on data sets, with confidence intervals. With a baseline, it also "
        "gives the paired gain. It trains nothing and promotes nothing.",
        examples=["reprise eval ./tuned --set test.jsonl --baseline Qwen/Qwen3-4B"],
        fails="a stage failed",
    )
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL)
    _add_overrides(evaluate, "eval.max_new_tokens=256")
    evaluate.add_argument("--set", dest="sets", action="append", metavar="FILE", help="a data set; may be repeated")
    evaluate.add_argument(
        "--samples", type=int, metavar="N", help="responses to each row of a --set (default: 1, greedy)"
    )
    evaluate.add_argument("--baseline", metavar="MODEL", help="compare with this model (default: the recipe's, if any)")
    evaluate.add_argument("--recipe", metavar="RECIPE", help="use this recipe's sets, reward and pool")

    serve = add(
        "serve",
        "registry:serve",
        summary="serve a registered model through the OpenAI chat API",
        description="Serves a registered model's champion through the OpenAI chat API until Ctrl-C. When another "
        "version becomes the champion, the server switches to it.",
        examples=["reprise serve tickets --port 8000"],
    )
    serve.add_argument("name", metavar="NAME", nargs="?", help=_NAME)
    serve.add_argument("--version", type=int, metavar="N", help="serve this version instead of the champion")
    serve.add_argument(
        "--port", type=int, default=8000, metavar="P", help="the port; 0 takes any free one (default: 8000)"
    )
    serve.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; any but loopback needs a key in REPRISE_SERVE_KEY (default: 127.0.0.1)",
    )

    rollback = add(
        "rollback",
        "registry:rollback",
        summary="make an earlier version the champion again",
        description="Moves the registry's alias `champion` back to the previous champion. A second call undoes it.",
        examples=["reprise rollback tickets", "reprise rollback tickets --to 3"],
    )
    rollback.add_argument("name", metavar="NAME", nargs="?", help=_NAME)
    rollback.add_argument("--to", type=int, metavar="VERSION", help="the new champion (default: the previous one)")

    convert = add(
        "convert",
        "convert:convert",
        summary="convert between Hugging Face and Megatron checkpoints",
        description="Turns a Hugging Face model into a Megatron checkpoint, or a checkpoint of Reprise's into a "
        "Hugging Face model. A run does both by itself, so this is only for use outside a run.",
        examples=["reprise convert Qwen/Qwen3-4B qwen-mg --to megatron", "reprise convert qwen-mg qwen-hf --to hf"],
    )
    convert.add_argument("source", metavar="SRC", help="a model's folder or Hub name, or a checkpoint's folder")
    convert.add_argument("target", metavar="DST", help="the folder to create")
    convert.add_argument("--to", required=True, choices=["megatron", "hf"], help="the format of DST")
    for key in ("tensor", "pipeline", "expert"):
        text = f"the {key}-parallel size to write a Megatron checkpoint for (default: 1)"
        convert.add_argument(f"--{key}", type=int, default=1, metavar="N", help=text)

    parity = add(
        "parity",
        "parity:parity",
        summary="tell whether two set-ups of a recipe learn alike",
        description="Compares the finished runs of two set-ups of one recipe, such as on GPUs and on NPUs, and tells "
        "whether they learn alike within the margins.",
        examples=["reprise parity 3fa85f,9c1e07,b2d4aa 77e0c1,05ab9e,e41f38 --margin accuracy=0.03"],
        fails="they are not shown to be alike",
    )
    parity.add_argument("first", metavar="RUNS", help="the first set-up's runs, one for each seed, separated by commas")
    parity.add_argument("second", metavar="RUNS", help="the second set-up's runs")
    parity.add_argument(
        "--margin",
        dest="margins",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="the largest difference that counts as alike, as in reward=0.02; may be repeated",
    )


def _operate(add: _Add) -> None:
    up = add(
        "up",
        "services:up",
        summary="start Prefect, MLflow and a worker",
        description="Starts Prefect, MLflow and a worker in the background, and registers Reprise's deployments. Use "
        "it to browse runs, or to start them from Prefect. `reprise run` does not need it.",
        examples=["reprise up"],
    )

    deploy = add(
        "deploy",
        "services:deploy",
        summary="register a recipe with Prefect, to run on a schedule",
        description="Does what `reprise up` does, and adds a Prefect deployment for one recipe. With --cron, the "
        "recipe runs on that schedule.",
        examples=["reprise deploy recipe.yaml --cron '0 22 * * FRI' --timezone Asia/Shanghai"],
    )
    _add_recipe(deploy)
    deploy.add_argument("--name", help="the deployment's name (default: the name of the recipe's file)")
    deploy.add_argument("--cron", metavar="SCHEDULE", help="when to run, as a cron expression (default: on request)")
    deploy.add_argument("--timezone", "--tz", metavar="ZONE", help="the schedule's time zone (default: UTC)")
    for each in (up, deploy):
        each.add_argument("--no-worker", action="store_true", help="leave the runs to workers of your own")

    add(
        "down",
        "services:down",
        summary="stop what `up` or `deploy` started",
        description="Stops the worker and the servers, and cancels the worker's runs. Servers that a `reprise run` or "
        "`reprise serve` is using stop when that ends.",
        examples=["reprise down"],
        fails="a pool could not be released",
    )

    gc = add(
        "gc",
        "gc:gc",
        summary="free disk space, and remove abandoned pools",
        description="Removes the checkpoints, rollouts and exports of completed runs that are past the `retention` "
        "settings, and the pools that crashed runs left behind. Reports, logs and champions stay. A recipe tells it "
        "which cluster to look in.",
        examples=["reprise gc --dry-run", "reprise gc retention.days=7"],
        fails="something could not be removed",
    )
    _add_recipe(gc, "retention.days=7", default="only the site file")
    gc.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")

    image = add(
        "image",
        "cluster:image",
        summary="print a recipe's Containerfile, or build its image",
        description="Prints the Containerfile of a recipe's engine image, or builds the image. A build is pushed to "
        "`image.repository` if that is set.",
        examples=["reprise image render qwen3-4b-dapo pool.accelerator=cuda"],
        fails="the build failed",
    )
    image.add_argument("action", choices=["render", "build"], help="`render` prints, and `build` builds and pushes")
    _add_recipe(image, "pool.device=910c")

    pool = add(
        "pool",
        "cluster:pool",
        summary="print a recipe's RayCluster manifest",
        description="Prints the Kubernetes objects that a recipe's `kuberay` pool would create. It creates nothing.",
        examples=["reprise pool render recipe.yaml"],
    )
    pool.add_argument("action", choices=["render"], help="the only action")
    _add_recipe(pool, "pool.nodes=2")


_TASKS = {
    "write a recipe": _write_a_recipe,
    "check before training": _check_before_training,
    "train": _train,
    "experiment, and find out why": _experiment,
    "evaluate, serve and convert models": _use_models,
    "servers, schedules and clusters": _operate,
}
