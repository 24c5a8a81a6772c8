"""Turns an episode's failure into a result: the port at fault, the shortest scenario, the cause."""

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
    """Return the failure's result as it stands before any replay or diagnosis."""
    # Only the `close` after the scenario's end can fail without a rule.
    rule = violation.rule or RULES["stream.combined"]
    flags = [f"--seed={settings.seed}"]
    if rule.level == "should":
        flags.append("--strict")
    if episode.number is not None:
        flags.append(f"--episode={episode.number}")
    return replace(
        failure_of(Case(rule, "soak", "history"), violation),
        example=f"{episode.title}, not shortened",
        rerun=settings.command_line("soak", flags),
    )


def investigate(episode: Episode, violation: Violation, settings: Settings) -> CaseResult:
    """Replay, shorten and diagnose a failed episode.

    Each implementation first plays the episode alone, which shows which one is at fault. If none
    fails alone, the original mixture plays it.
    """
    world = episode.scenario[0]
    size = world.size if isinstance(world, NewWorld) and world.port is None else 1
    members = list({member.name: member for member in episode.members[:size]}.values())
    line_ups = [[member] for member in members]
    if len(members) > 1:
        line_ups.append(list(episode.members[:size]))
    for line_up in line_ups:
        with World(line_up[0], "world", settings.timeout) as new_world:
            replayer = Replayer(new_world, members=line_up)
            if found := _shortest(replayer, episode, violation):
                return _explained(
                    episode, found, replace(settings, implementations=line_up), settings
                )
    return _explained(episode, violation, replace(settings, implementations=members), settings)


def _shortest(replayer: Replayer, episode: Episode, violation: Violation) -> Violation | None:
    """Return the violation of the shortest scenario that fails, or None if no replay fails."""
    scenario, first = episode.scenario, None
    if violation.rule and violation.rule.level == "should":
        # If a `must` rule fails without the stops and long pauses, report that instead.
        calm = rewritten(scenario, _unless_a_stop_or_long_pause)
        found = replayer.replay(calm) if calm != scenario else None
        if found and found.rule and found.rule.level == "must":
            scenario, first = calm, found
    first = first or replayer.reproduce(scenario, violation)
    if not first and episode.past:
        scenario = episode.past + scenario
        first = replayer.reproduce(scenario, violation)
    if not first:
        return None
    return replayer.shorten(scenario, first, keeping.SEARCH_SECONDS) or first


def _unless_a_stop_or_long_pause(step: Step) -> Step | None:
    return None if isinstance(step, Fault) and (step.kind == "stop" or step.seconds > 1) else step


def _explained(
    episode: Episode, violation: Violation, suspects: Settings, settings: Settings
) -> CaseResult:
    """Return the diagnosed result. `suspects` lists only the ports under suspicion."""
    result = first_result(episode, violation, settings)
    names = [member.name for member in suspects.implementations]
    if len(names) > 1:
        # A file is played by one implementation, so a mixture's scenario is shown but not saved.
        shown = violation.scenario or text_of(episode.scenario)
        example = f"{episode.title}, whose ranks are {', '.join(names)}\n{shown}".strip()
        result = replace(result, example=example, scenario=None)
    elif violation.scenario:
        at_fault = names if len(settings.implementations) > 1 else []
        result = replace(result, example=episode.title, at_fault=at_fault)
    explained = Judge(suspects).explain(Trial(result, violation))
    drafts = (result.scenario,) if result.scenario else ()
    return replace(explained, case=replace(result.case, rule=explained.rule), drafts=drafts)
