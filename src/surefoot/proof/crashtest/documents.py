"""A report as a self-contained HTML page, and as JUnit XML."""

import html

from surefoot.proof import junit
from surefoot.proof.crashtest.results import FAILING, MEANINGS, Report, Trial, Verdict, remarks, title

_STYLE = """
:root { color-scheme: light dark; --good: #17692f; --safe: #7a5600; --bad: #b3261e; --dim: #5f6368; --line: #8884 }
@media (prefers-color-scheme: dark) { :root { --good: #6fd08c; --safe: #e6c060; --bad: #ff8a80; --dim: #a8adb3 } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
body, pre { overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin-top: 2rem } h3 { font-size: .9rem; margin: .8rem 0 .2rem }
pre { white-space: pre-wrap; background: #8881; padding: .5rem .7rem; margin: 0; border-radius: 4px }
td, th { text-align: left; padding: .1rem 1.2rem .1rem 0; vertical-align: top } th, .count { white-space: nowrap }
details { border-top: 1px solid var(--line); padding: .35rem 0 } details > div { padding: 0 0 .7rem 1.1rem }
summary { cursor: pointer } summary b { display: inline-block; min-width: 6.5rem }
.good { color: var(--good) } .safe { color: var(--safe) } .bad { color: var(--bad) } .dim { color: var(--dim) }
"""


def _html(value: str) -> str:
    return html.escape(junit.escaped(value))


def _tone(verdict: Verdict) -> str:
    return "bad" if verdict in FAILING else {"once": "good", "parked": "safe"}.get(verdict, "dim")


def _block(heading: str, text: str) -> str:
    return f"<h3>{heading}</h3><pre>{_html(text)}</pre>" if text.strip() else ""


def _numbered(lines: list[str]) -> str:
    return "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))


def _page(command: str, summary: str, tone: str, *rest: str) -> str:
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
            f"<title>Crash test: {_html(command)}</title><style>{_STYLE}</style><main>",
            f"<h1>Crash test of <code>{_html(command)}</code></h1>",
            f'<p><b class="{tone}">{_html(summary)}</b></p>',
            *rest,
            "</main></html>\n",
        ]
    )


def _trial(trial: Trial) -> str:
    state = " open" if trial.verdict in FAILING else ""
    return (
        f'<details{state}><summary><b class="{_tone(trial.verdict)}">{trial.verdict}</b> '
        f"{_html(title(trial))}</summary><div><p>{_html(trial.reason or MEANINGS[trial.verdict])}</p>"
        + _block("Effects", "\n".join(trial.effects) or "none")
        + _block("Requests, in order", _numbered(trial.requests))
        + _block("Repeat this trial", trial.repeat)
        + _block("End of the last run's output", trial.output)
        + "</div></details>"
    )


def as_html(report: Report) -> str:
    counts = "".join(
        f'<tr><th class="{_tone(verdict)}">{verdict}<td class="count">{count}<td class="dim">{MEANINGS[verdict]}'
        for verdict, count in report.counts.items()
    )
    sections = {
        "Failed trials": report.failures,
        "Trials that did not fail": [t for t in report.trials if t.verdict not in FAILING],
    }
    return _page(
        report.command,
        report.summary,
        "good" if report.passed else "bad",
        f"<table>{counts}</table>",
        f"<p>Provider: {report.provider}. Effects counted by: {' and '.join(report.counted_by) or 'nothing'}.</p>",
        *(f"<p>{_html(remark)}</p>" for remark in remarks(report)),
        _block("Effects of the clean run", "\n".join(report.effects)),
        *(f"<h2>{name}</h2>{''.join(map(_trial, trials))}" for name, trials in sections.items() if trials),
    )


def error_as_html(command: str, error: str) -> str:
    return _page(command, "The test did not run to its end.", "bad", _block("Why", error))


def as_junit(report: Report) -> str:
    error = "" if report.passed or report.failures else " ".join([report.summary, *report.unproven])
    return _junit(report.command, report.trials, error, report.seconds, remarks(report))


def error_as_junit(command: str, error: str) -> str:
    return _junit(command, [], error, 0.0, [])


def _junit(command: str, trials: list[Trial], error: str, seconds: float, said_besides: list[str]) -> str:
    """`error` is why a test with no failure is no pass, which a CI server must not show as green."""
    name = f"surefoot crashtest: {command}"
    cases = [_case(name, trial) for trial in trials]
    if error:
        cases.append(junit.Case(name, "a crash is tried and its effects are counted", "error", error))
    return junit.document(name, cases, seconds, "\n".join(said_besides))


def _case(group: str, trial: Trial) -> junit.Case:
    said = f"{trial.verdict}: {trial.reason or MEANINGS[trial.verdict]}"
    case = junit.Case(group, trial.point, "passed", said, seconds=trial.seconds)
    if trial.verdict in FAILING:
        details = f"Repeat: {trial.repeat}\n\n{_numbered(trial.requests)}\n\n{trial.output}"
        return case._replace(result="failure", details=details, failure_type=trial.verdict)
    return case._replace(result="skipped") if trial.verdict == "not reached" else case._replace(details=said)
