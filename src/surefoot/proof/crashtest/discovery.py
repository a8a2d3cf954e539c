"""`--init`: a routes file, written from the requests of one clean run."""

import json
import os
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator

from surefoot.core.errors import Invalid
from surefoot.proof.crashtest import runs
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.proxy import Exchange
from surefoot.proof.crashtest.results import Report
from surefoot.proof.crashtest.routes import MOCK, Route, check_address
from surefoot.proof.crashtest.sweep import harness_for

_ID = re.compile(r"(?!(v|oauth)\d\w{0,8}$).*\d.*|[a-z]{2,8}_\w*[A-Z]\w*")
_CHANGES_NOTHING = re.compile(
    r"/(chat/completions|embeddings|oauth2?/token)$|^(/v1)?/(completions|responses)$|(?i:generateContent)$"
)
_NOT_A_PROVIDER = re.compile(r"(?i)_proxy$|^(PIP|UV|NPM|OTEL)_|^SUREFOOT_")
_HEADER = """\
# Routes for `surefoot crashtest --routes`, from one clean run. The first route that matches a request applies.
# Check `effect` and `keys` against each real provider: the test believes them.
"""


def write_routes(options: Options) -> Report:
    """Every variable that holds the address of a fake is pointed at the proxy, which passes on whatever comes."""
    started, path = time.monotonic(), options.routes_file
    if path.exists() or not path.parent.is_dir():
        raise Invalid(f"--init writes a new file, and cannot write {path}. Remove it, or name another with --routes.")
    with harness_for(options, list(_candidates(options))) as (harness, pool):
        clean = pool.submit(runs.clean_run, harness, is_first=True).result()
    groups = defaultdict[tuple[str, str], list[Exchange]](list)
    for each in clean.exchanges:
        method, _, target = harness.credentials.hidden_in(each.name).replace("<hidden>", "*").partition(" ")
        groups[
            each.env, f"{method} " + "/".join("*" if _ID.fullmatch(part) else part for part in target.split("/"))
        ].append(each)
    if not groups:
        raise Invalid(
            "The clean run sent no request that the proxy could see. Start your fakes, and set the variables from "
            "which the program takes their addresses, as in OPENAI_BASE_URL=http://127.0.0.1:8000/v1."
        )
    # A wildcard also matches slashes, so a longer path must come before a shorter one that would swallow it.
    ordered = sorted(groups, key=lambda group: (group[0], -group[1].count("/"), group[1].count("*")))
    path.write_text("\n".join([_HEADER, *(_table(match, groups[env, match]) for env, match in ordered)]), "utf-8")
    return Report(
        command=harness.credentials.hidden_in(shlex.join(options.command)),
        provider=options.provider,
        counted_by=[],
        effects=clean.evidence.traffic.applied,
        points=0,
        notes=[
            f"Wrote {len(groups)} route{'s' * (len(groups) > 1)} to {path}. Check them, then run with --routes {path}."
        ],
        trials=[],
        seconds=round(time.monotonic() - started, 3),
        not_tried=[],
        unproven=[],
    )


def _candidates(options: Options) -> Iterator[Route]:
    for name, value in {**os.environ, **options.env}.items():
        try:
            check_address(value, name, allow_network=options.allow_network)
        except Invalid:
            continue
        if not _NOT_A_PROVIDER.search(name):
            yield Route("* *", name, value)


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # which is TOML too, for strings and lists of them


def _table(match: str, requests: list[Exchange]) -> str:
    first = requests[0]
    lines = ["[[route]]", f"match = {_quoted(match)}", f"env = {_quoted(first.env)}"]
    if first.route and first.env != MOCK:
        lines.append(f"upstream = {_quoted(first.route.upstream)}")
    is_to_a_model = "model" in first.fields and ("messages" in first.fields or "messages.0.role" in first.fields)
    if first.is_effect and (is_to_a_model or _CHANGES_NOTHING.search(match.partition(" ")[2])):
        lines.append("effect = false  # it looks like a request to a model, or for a token")
    elif first.is_effect:
        seen = "The program sent an Idempotency-Key." if any(each.key for each in requests) else "No key was sent."
        lines.append(f'keys = "ignored"  # {seen} Write "honoured" if the real provider honours them.')
        if names := list(first.fields)[:10]:
            lines.append(f"# identity = {_quoted(names)}  # keep those that make two requests the same effect")
    else:
        lines.append("effect = false  # Write true if this request acts, as one that sends a message does.")
    return "\n".join(lines) + "\n"
