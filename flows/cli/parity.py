"""`reprise parity`: compares the finished runs of two set-ups, in this process."""

from argparse import Namespace
from collections.abc import Sequence

from pydantic import ValidationError

from reprise.artifacts.errors import EngineError, InputError, RepriseError
from reprise.artifacts.formats.parity import Margins
from reprise.artifacts.report.parity import describe_verdict
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.cli.outcome import Outcome
from reprise.flows.cli.services import describe_interfaces, interface_urls, running_flows
from reprise.flows.comparison.inputs import ComparisonInputs
from reprise.flows.servers.local import Services


def parity(arguments: Namespace) -> Outcome:
    workspace, margins = Workspace.from_environment(), read_margins(arguments.margins)
    inputs = ComparisonInputs(workspace, [_names(arguments.first), _names(arguments.second)], margins)
    services, comparison = Services(workspace), inputs.comparison
    with running_flows(services, "reprise.flows.parity"):
        from reprise.flows.parity import parity_of_runs

        try:
            verdict = parity_of_runs([each.run for each in inputs.first], [each.run for each in inputs.second])
        except RepriseError:
            raise
        except Exception as error:
            raise EngineError(f"The comparison failed: {type(error).__name__}: {error}") from error
    places = {"comparison": comparison.id, "dir": str(comparison.folder), "plot": str(comparison.plot)}
    data = verdict.model_dump(mode="json", exclude={"format"}) | places | interface_urls(services)
    text = f"{describe_verdict(verdict)}\n\nPlot: {comparison.plot}\n\n{describe_interfaces(services)}"
    return Outcome(data, text, exit_code=0 if verdict.alike else 1)


def _names(side: str) -> list[str]:
    if not (names := side.replace(",", " ").split()):
        raise InputError("A side names no run. Give its runs with commas between them, as `reprise status` lists them.")
    return names


def read_margins(given: Sequence[str]) -> Margins:
    values = {name.strip(): value for name, _, value in (each.partition("=") for each in given)}
    if len(values) < len(given):
        raise InputError("A margin is given twice. Remove one.")
    try:
        return Margins.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = problem["loc"][0]
        if name not in Margins.model_fields:
            raise InputError(f"There is no margin `{name}`. Use one of: {', '.join(Margins.model_fields)}.") from None
        raise InputError(f"The margin `{name}` is {problem['input']!r}. {problem['msg']}, as in {name}=0.02.") from None
