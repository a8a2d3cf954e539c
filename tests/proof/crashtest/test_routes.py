"""The routes file, as people write it and as `--init` does."""

import socket
import sys
import tomllib

import pytest

import surefoot
from surefoot.proof.crashtest.discovery import write_routes
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.routes import read_routes

SOUND = '[[route]]\nmatch = "POST /v1/refunds"\nenv = "BANK"\nreply = "{}"\n'
UPSTREAM = SOUND.replace('reply = "{}"', 'upstream = "%s"')


def init(victims, command, env):
    write_routes(Options(command, init=True, cwd=str(victims.folder), env=env))


@pytest.fixture
def read(tmp_path):
    def read(content, allow_network=False):
        (tmp_path / "routes.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_routes(tmp_path / "routes.toml", allow_network=allow_network)

    return read


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SOUND + "identiy = []", "route 1: `identiy` is not a key of a route. Did you mean `identity`?"),
        (SOUND + SOUND.replace("refunds", "x") + "keys = true", 'route 2: `keys` must be "honoured" or "ignored"'),
        (SOUND + 'effect = "no"', "`effect` is wrong. Expected `bool`, got `str`"),
        (SOUND + "at_most = -1", "`at_most` is wrong"),
        (SOUND + "identity = [1]", "`identity` is wrong"),
        (SOUND + 'upstream = "http://127.0.0.1:1"', "`upstream` or `reply`, but not both"),
        (SOUND.replace('reply = "{}"', ""), "give `upstream`"),
        (SOUND.replace("POST ", ""), "`match` must be a method and a path"),
        ("[[route]]\nenv = 'BANK'", "`match` must be a method and a path"),
        (SOUND.replace("BANK", "$BANK"), "`env` must name"),
        (SOUND.replace("POST", "GET") + "keys = 'honoured'", "`keys` applies only to an effect"),
        (SOUND.replace("refunds", "*") + "effect = false\n" + SOUND, "route 2: the earlier route POST /v1/"),
        (SOUND * 2, "route 2: `match` is the same"),
        (UPSTREAM % "localhost:12111", "`upstream` must be an address"),
        (UPSTREAM % "http://localhost:port", "`upstream` must be an address"),
        (UPSTREAM % "http://me:hunter2@localhost", "with no user or password"),
        (UPSTREAM % "http://localhost/a" + UPSTREAM.replace("refunds", "x") % "http://localhost", "the same path"),
        (SOUND.replace("route", "routes"), "unknown key `routes`"),
        (SOUND.replace("[[route]]", "[route]"), "in double brackets"),
        ("", "has no `route`"),
        ("[[route]]\nmatch = POST", "not valid TOML: Invalid value (at line 2"),
        (SOUND.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_mistake_names_its_key(read, content, message):
    with pytest.raises(surefoot.Invalid) as refused:
        read(content)
    assert message in str(refused.value) and "hunter2" not in str(refused.value)


def test_a_file_from_windows_reads_like_any_other(read):
    assert read(SOUND.replace("\n", "\r\n").encode("utf-8-sig")) == read(SOUND)


@pytest.mark.parametrize("host", ["192.0.2.1", "bank.invalid", "127.0.0.1.invalid", "[2001:db8::1]"])
def test_an_upstream_beyond_loopback_is_refused_as_the_file_is_read(read, monkeypatch, host):
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, None)
    with pytest.raises(surefoot.Invalid, match=r"`upstream` is on .* beyond loopback.*--allow-network"):
        read(UPSTREAM % f"https://{host}")
    assert read(UPSTREAM % f"https://{host}", allow_network=True)


def test_init_writes_routes_that_the_test_can_use(victims, fake, tmp_path):
    url = fake(lambda request, body: (200, {}))
    program = """
        import urllib.request
        def call(url, body=None):
            urllib.request.urlopen(urllib.request.Request(url, body, {"Authorization": "Bearer sk-private"})).close()
        call(os.environ["MODEL_URL"] + "/chat/completions", b'{"model": "m"}')
        for order in ("ch_7", "ch_8"):
            call(os.environ["BANK_URL"] + f"/v1/charges/{order}")
            call(os.environ["BANK_URL"] + f"/v1/charges/{order}/refunds", b"amount=1200")
    """
    fakes = {"MODEL_URL": url + "/v1", "BANK_URL": url, "UNUSED_URL": url}
    init(victims, victims.write(program), fakes)
    written = (tmp_path / "routes.toml").read_text()
    assert tomllib.loads(written)["route"] == [
        {"match": "POST /v1/charges/*/refunds", "env": "BANK_URL", "upstream": url, "keys": "ignored"},
        {"match": "GET /v1/charges/*", "env": "BANK_URL", "upstream": url, "effect": False},
        {"match": "POST /v1/chat/completions", "env": "MODEL_URL", "upstream": url + "/v1", "effect": False},
    ]
    assert "Write true if this request acts" in written
    assert '# identity = ["amount"]' in written and "sk-private" not in written
    [trial] = victims.sweep(program, routes="routes.toml", at="during request #3").trials
    assert (trial.detail, trial.reason) == ("GET /v1/charges/ch_8", "repeated: /v1/charges/ch_7/refunds amount=1200")
    with pytest.raises(surefoot.Invalid, match="writes a new file"):
        init(victims, victims.write(program), fakes)
    assert (tmp_path / "routes.toml").read_text() == written


def test_init_says_how_to_be_seen(victims, tmp_path):
    with pytest.raises(surefoot.Invalid, match="sent no request that the proxy could see"):
        init(victims, [sys.executable, "-S", "-c", ""], {})
    assert not (tmp_path / "routes.toml").exists()
