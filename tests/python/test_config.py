"""The TOML configuration."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from contextlib import contextmanager

import pytest
from conftest import EXECUTABLE, ROOT, eventually

RELEASES = sorted((ROOT / "tests/python/configs").glob("*.toml"))
SHIPPED = ROOT / "deploy/afdlink.toml"


def run(*arguments, **options):
    return subprocess.run([EXECUTABLE, *arguments], capture_output=True, text=True, timeout=300, **options)


def settings(path):
    done = run("check-config", "--json", path)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def as_typed(text):
    """What `settings` should give, by Python's parser."""

    def words(value):
        return [v if isinstance(v, str) else json.dumps(v) for v in (value if isinstance(value, list) else [value])]

    tables = tomllib.loads(text).items()
    return {name: {key: words(value) for key, value in table.items()} for name, table in tables if table}


@contextmanager
def daemon(*arguments, **options):
    with subprocess.Popen([EXECUTABLE, *arguments], stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


@pytest.fixture
def config(tmp_path):
    return tmp_path / "afdlink.toml"


@pytest.mark.parametrize("path", [*RELEASES, SHIPPED], ids=lambda path: path.name)
def test_every_release_s_file_still_opens(path):
    assert settings(path) == as_typed(path.read_text())


@pytest.mark.parametrize(
    "command", ["scheduler", "server", "up", "demo", "bench", "status", "trace", "drain", "doctor"]
)
def test_every_flag_is_a_key_in_some_release_s_file(command):
    flags = set(re.findall(r"^  --([a-z-]+)", run(command, "--help").stdout, re.MULTILINE))
    assert flags - {key for path in RELEASES for key in tomllib.loads(path.read_text()).get(command, {})} == {"config"}


def test_shipped_comments_are_settings_that_work(config):
    config.write_text(re.sub(r"^#(?=\w)", "", SHIPPED.read_text(), flags=re.MULTILINE))
    assert settings(config)["server"]["interface"] == ["mlx5_0", "mlx5_1:2"]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", '\t # a "comment" = [1]\n'),
        lambda text: "\ufeff" + text.partition("\n")[2].replace("\n", " #\r\n").rstrip(),
    ],
    ids=["crlf", "bom", "comments", "all"],
)
def test_other_editors_files_read_like_a_clean_one(config, change):
    config.write_bytes(change(RELEASES[0].read_text()).encode())
    assert settings(config) == settings(RELEASES[0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[server]\ncolour = 1", ":2: server.colour: unknown key"),
        ("[server]\nlog_level = 'info'", "server.log_level: unknown key"),
        ("[server]\nconfig = 'other.toml'", "server.config: unknown key"),
        ("[server]\nlisten = 'a:1'", "server.listen: unknown key here; it belongs under one of [scheduler]"),
        ("[sevrer]\nport = 1", "sevrer.port: unknown key here; it belongs under one of [server]"),
        ("scheduler = 'a:1'", ":1: scheduler: unknown key here; it belongs under one of [common] [server]"),
        ("[common]\ncpus = '1'", "common.cpus: unknown key here"),
        ("[common]\nscheduler = 'head'", "common.scheduler: --scheduler: 'head' is not HOST:PORT"),
        ("[common]\nscheduler = ''", "common.scheduler"),
        ("[server]\ntransport = 'pigeon'", "server.transport: --transport: pigeon not in"),
        ("[server]\nport = 65535", "server.port"),
        ("[server]\nport = 1.5", "server.port"),
        ("[server]\nport = true", "server.port: it is not a switch"),
        ("[server]\nport = [1]", "server.port: it takes one value"),
        ("[server]\nport = 2027-01-01", "server.port: a value is"),
        ("[server]\ncpus = 'all'", "server.cpus"),
        ("[server]\nmemory-per-user = -1", "server.memory-per-user"),
        ("[server]\nmemory-per-user = 'lots'", "server.memory-per-user"),
        ('[server]\nnode = "a\\nb"', "server.node: --node: the node's name holds a control character"),
        ('[server]\nsocket = "a\\u0000b"', "server.socket: the value holds a NUL"),
        ("[server.verbs]\ngid-index = 1", "server.verbs"),
        ("[scheduler]\nsilence = nan", "scheduler.silence: the value is not finite"),
        ("[status]\njson = 'yes'", "status.json: it takes true or false"),
        ("[server]\ntransport = tcp", ":2: not TOML in UTF-8, at `transport = tcp`"),
        ("[server]\r\nport\u00a0= 1\r\n", "at `port??= 1`"),
        ("[server]\nport = 1\nport = 2", ":3: not TOML in UTF-8, at `port = 2`"),
        pytest.param("a." * 8000 + "a = 1", "a.a: a value is", id="deep_key"),
        pytest.param("a = " + "[" * 16000, "not TOML", id="deep_list"),
        pytest.param("#" * 16385, "at most 16384 bytes", id="large"),
    ],
)
def test_mistake_is_refused_with_the_file_and_the_key(config, text, cause):
    config.write_text(text)
    for done in (run("check-config", config), run("server", "--config", config, "--secret-file", "/nonexistent")):
        assert (done.returncode, done.stdout) == (2, "")
        assert done.stderr.startswith(f"afdlink: {config}")
        assert cause in done.stderr


@pytest.mark.parametrize(("path", "cause"), [("/nonexistent", "No such"), ("/", "directory"), ("/dev/zero", "large")])
def test_what_is_no_file_is_refused(path, cause):
    done = run("check-config", path)
    assert (done.returncode, path in done.stderr, cause in done.stderr) == (2, True, True)


@pytest.fixture
def scheduler(config, tmp_path):
    """A scheduler with a secret, and a configuration that leads to it."""
    (tmp_path / "secret").touch(0o600)
    (tmp_path / "secret").write_text("s" * 32)
    text = f"""
        [scheduler]
        listen = "127.0.0.1:0"
        runtime-dir = "{tmp_path}"
        [server]
        node = "from the file"
        transport = "tcp"
        runtime-dir = "{tmp_path}"
        [status]
        json = true
        [common]
        secret-file = "{tmp_path}/secret"
    """
    config.write_text(text)
    with daemon("scheduler", "--config", config) as address:
        config.write_text(f'{text}scheduler = "{address}"')
        yield address


def test_one_file_serves_daemons_and_tools_and_flags_win(config, scheduler, tmp_path):
    def nodes():
        return sorted(node["name"] for node in json.loads(run("status", "--config", config).stdout)["nodes"])

    environment = os.environ | {"AFDLINK_SOCKET": f"{tmp_path}/second"}
    with (
        daemon("server", "--config", config) as first,
        daemon("server", "--node", "flag", "--config", config, env=environment) as second,
    ):
        assert (first, second) == (f"{tmp_path}/server.sock", f"{tmp_path}/second")
        eventually(lambda: nodes() == ["flag", "from the file"])
    assert run("status", "--config", config, "--secret-file", "").returncode == 1
    assert run("status", "--config", config, env=os.environ | {"AFDLINK_SECRET_FILE": "/nonexistent"}).returncode == 2


def test_tools_take_the_system_s_file_only_for_its_scheduler(config, scheduler, tmp_path):
    (tmp_path / "etc/afdlink").mkdir(parents=True)
    shutil.copy(config, tmp_path / "etc/afdlink")

    def packaged(*arguments):
        mount = f'mount --bind {tmp_path}/etc /etc && mount -t tmpfs run /run && exec "$@"'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-", EXECUTABLE, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.stdout, done.stderr
        return done.stdout

    assert json.loads(packaged("status"))["nodes"] == []
    assert json.loads(packaged("status", "--scheduler", scheduler))["nodes"] == []
    assert "fewer than two nodes" in packaged("doctor", "--scheduler", scheduler)
    assert "fewer than two nodes" not in packaged("doctor")
    with daemon("scheduler", "--listen", "127.0.0.1:0", "--runtime-dir", tmp_path) as other:
        assert not packaged("status", "--scheduler", other).startswith("{")
