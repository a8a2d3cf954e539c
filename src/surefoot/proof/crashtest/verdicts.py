"""The rules that turn a trial's evidence into a verdict."""

from surefoot.core.limits import shorten
from surefoot.proof.crashtest.baseline import Baseline
from surefoot.proof.crashtest.diff import Difference
from surefoot.proof.crashtest.evidence import Evidence, Traffic
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.results import Verdict
from surefoot.proof.crashtest.wording import differing_fields, ending, listed


def judge_clean_run(traffic: Traffic) -> tuple[Verdict, str]:
    """Trials are held against the clean run, so what is wrong in it already would pass in each of them."""
    if traffic.excess:
        advice = "If that is meant, give its route an `at_most` in --routes"
        return "duplicated", f"repeated with no fault at all: {listed(traffic.excess)}. {advice}"
    if traffic.conflicts:
        return "lost", f"refused, because the key belongs to another request: {listed(traffic.conflicts)}"
    return "once", ""


def judge(trial: Evidence, baseline: Baseline, options: Options) -> tuple[Verdict, str]:
    """The first rule that applies decides, so a repeat is never excused by anything else."""
    found, stores, clean = baseline.compare(trial), trial.stores, baseline.clean.stores
    who, status, output, _ = trial.ending
    rerun = f"{who} {ending(status, options.timeout)}"
    unsettled = "".join(f"; {each}" for each in (*stores.blocked, *stores.unknown, *stores.unfinished)[:2])
    shows_unknown, says_unknown = (
        len(stores.unknown) > len(clean.unknown),
        status is not None and status == options.parked_exit,
    )
    if found.effects.repeated:
        return "duplicated", f"repeated: {listed(found.effects.repeated)}"
    if trial.traffic.unmatched:
        return "diverged", f"no route matches {listed(trial.traffic.unmatched)}"
    if trial.traffic.bypassed and not baseline.clean.traffic.bypassed:
        return "diverged", f"connected to {listed(trial.traffic.bypassed)} directly, where effects are not counted"
    if status is None:
        return "stuck", rerun + unsettled
    if found.effects.unexpected:
        return "diverged", _instead(found.effects)
    if found.untied:
        return "diverged", f"found {listed(found.untied)}, which were one value in the clean run"
    if found.invented:
        return "diverged", f"sent {listed(found.invented)}, where the clean run sent an id from a reply"
    if found.is_new_problem and (shows_unknown or says_unknown or not found.effects.missing):
        return "diverged", found.observe_problem
    if len(stores.blocked) > len(clean.blocked):
        return "stuck", rerun + unsettled
    if shows_unknown:
        return "parked", listed(stores.unknown)
    if says_unknown:
        return "parked", f"{rerun}, which is its word that an outcome is unknown"
    if not trial.ending.is_success:
        last_words = output.strip().rpartition("\n")[2]
        return "stuck", rerun + (unsettled or (last_words and f": {shorten(last_words)}"))
    if found.effects.missing or found.observe_problem:
        missing = found.effects.missing and f"missing: {listed(found.effects.missing)}"
        return "lost", "; ".join(each for each in (missing, found.observe_problem) if each)
    if found.outcomes.missing:  # a further run is no finding: a program may give each start a run of its own
        return "diverged" if found.outcomes.unexpected else "lost", _instead(found.outcomes) + unsettled
    if found.data.repeated:
        return "duplicated", f"repeated: {listed(found.data.repeated)}"
    if found.data.unexpected or found.data.missing:
        return "diverged" if found.data.unexpected else "lost", _instead(found.data)
    if len(stores.unfinished) > len(clean.unfinished):
        return "once", f"but a worker would resume what the crash left: {listed(stores.unfinished)}"
    return "once", ""


def _instead(difference: Difference) -> str:
    if difference.unexpected and (fields := differing_fields(difference.unexpected[0], difference.missing)):
        return fields + f"; and {len(difference.unexpected) - 1} more" * (len(difference.unexpected) > 1)
    found, expected = (listed(lines) or "nothing" for lines in (difference.unexpected, difference.missing))
    return f"found {found}, where the clean run had {expected}"
