"""From an episode's failure to a result: whose it is, its shortest scenario, and its cause."""

from dataclasses import replace

from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.model.case import Case
from conformance.model.results import CaseResult, failure_of
from conformance.model.violation import Violation
from conformance.runner import keeping
from conformance.runner.judge import Judge
from conformance.runner.trial import Trial
from conformance.scenario.editing import rewritten
from conformance.scenario.printing import text_of
from conformance.scenario.replay import Replayer
from conformance.scenario.steps import Fault, NewWorld, Step
from conformance.spec.rules import RULES
from conformance.tools.soak.episodes import Episode


def first_result(episode: Episode, violation: Violation, settings: Settings) -> CaseResult:
    # Only the last `close` of an episode can fail outside the scenario.
    rule = violation.rule or RULES["stream.combined"]
    flags = [f"--seed={settings.seed}", *["--strict"] * (rule.level == "should")]
    if episode.number is not None:
        flags.append(f"--episode={episode.number}")
    return replace(
        failure_of(Case(rule, "soak", "history"), violation),
        example=f"{episode.title}, not shortened",
        rerun=settings.command_line("soak", flags),
    )


def investigate(episode: Episode, violation: Violation, settings: Settings) -> CaseResult:
    """Each implementation first plays the episode alone, which shows whose fault it is."""
    world = episode.scenario[0]
    size = world.size if isinstance(world, NewWorld) and world.port is None else 1
    members = list({member.name: member for member in episode.members[:size]}.values())
    casts = [[member] for member in members] + [list(episode.members[:size])] * (len(members) > 1)
    for cast in casts:
        with World(cast[0], "world", settings.timeout) as world_of_cast:
            replayer = Replayer(world_of_cast, members=cast)
            if found := _shortest(replayer, episode, violation):
                return _explained(episode, found, replace(settings, implementations=cast), settings)
    return _explained(episode, violation, replace(settings, implementations=members), settings)


def _shortest(replayer: Replayer, episode: Episode, violation: Violation) -> Violation | None:
    scenario, first = episode.scenario, None
    if violation.rule and violation.rule.level == "should":
        # If a `must` rule fails without the stops and long pauses, report that instead.
        calm = rewritten(scenario, _unless_an_excuse)
        found = replayer.replay(calm) if calm != scenario else None
        if found and found.rule and found.rule.level == "must":
            scenario, first = calm, found
    first = first or replayer.reproduce(scenario, violation)
    if not first and episode.past:
        scenario = episode.past + scenario
        first = replayer.reproduce(scenario, violation)
    return first and (replayer.shorten(scenario, first, keeping.SEARCH_SECONDS) or first)


def _unless_an_excuse(step: Step) -> Step | None:
    return None if isinstance(step, Fault) and (step.kind == "stop" or step.seconds > 1) else step


def _explained(
    episode: Episode, violation: Violation, suspects: Settings, settings: Settings
) -> CaseResult:
    result = first_result(episode, violation, settings)
    names = [member.name for member in suspects.implementations]
    if len(names) > 1:
        # A scenario file is played by one implementation, so this one is only shown.
        shown = violation.scenario or text_of(episode.scenario)
        example = f"{episode.title}, whose ranks are {', '.join(names)}\n{shown}".strip()
        result = replace(result, example=example, scenario=None)
    elif violation.scenario:
        at_fault = names if len(settings.implementations) > 1 else []
        result = replace(result, example=episode.title, at_fault=at_fault)
    explained = Judge(suspects).explain(Trial(result, violation))
    drafts = (result.scenario,) if result.scenario else ()
    return replace(explained, case=replace(result.case, rule=explained.rule), drafts=drafts)
