"""Finding and fetching the original's source. cargo is real, and its registries are local mocks."""

import hashlib
import json
import os
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from conformance.implementations import rust_source
from conformance.implementations.builtin import built_in, prepare
from conformance.implementations.cache import CACHE_VARIABLE
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation
from tests.command import script
from tests.support import require_program

VERSION = "9.1.0"
PUBLISHED = b"// as published"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in a subfolder of a project, with an empty folder as cargo's default registry."""
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setenv("CARGO_HOME", str(tmp_path / "home"))
    for folder in ("project/below", "nothing"):
        (tmp_path / folder).mkdir(parents=True)
    replace_registry(tmp_path / "home", f'directory = "{tmp_path}/nothing"', "nothing")
    monkeypatch.chdir(tmp_path / "project/below")
    return tmp_path / "project"


@pytest.fixture
def copying_compiler(tmp_path, monkeypatch):
    """Install a fake rustc whose output is a copy of the transport, to show what was built."""
    (tmp_path / "bin").mkdir()
    body = '[ "$1" = --version ] && echo rustc 0 || cp tcp_transport.rs adapter'
    script(tmp_path / "bin", body, "rustc")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def mirror(tmp_path):
    root = tmp_path / "mirror"
    (root / "ys/cv").mkdir(parents=True)
    with tarfile.open(root / "crate", "w:gz") as archive:
        archive.add(write_crate(tmp_path / "unpacked"), f"yscv-model-{VERSION}")
    checksum = hashlib.sha256((root / "crate").read_bytes()).hexdigest()
    entry = {"name": "yscv-model", "vers": VERSION, "deps": [], "features": {}, "cksum": checksum}
    (root / "ys/cv/yscv-model").write_text(json.dumps(entry))
    with HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=root)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        (root / "config.json").write_text(json.dumps({"dl": url + "/crate?{version}"}))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f'registry = "sparse+{url}/"'
        server.shutdown()


@pytest.fixture
def vendored(tmp_path):
    write_crate(tmp_path / "vendor/yscv-model")
    return f'directory = "{tmp_path}/vendor"'


def write_crate(folder, version=VERSION):
    (folder / "src").mkdir(parents=True)
    (folder / "Cargo.toml").write_text(f'[package]\nname = "yscv-model"\nversion = "{version}"\n')
    (folder / ".cargo-checksum.json").write_text('{"files": {}}')
    (folder / "src/lib.rs").touch()
    (folder / "src/tcp_transport.rs").write_bytes(PUBLISHED)
    return folder


def replace_registry(folder, source, name="ours", file="config.toml"):
    folder.mkdir(exist_ok=True)
    text = f'[source.crates-io]\nreplace-with = "{name}"\n[source.{name}]\n{source}\n'
    (folder / file).write_text(text)


def fetch(version=VERSION):
    require_program("cargo")
    return rust_source.published_source(print, version)


@pytest.mark.parametrize("kind", ["mirror", "vendored"])
@pytest.mark.parametrize("place", ["home", "project/.cargo"])
def test_a_replaced_registry_is_used(request, tmp_path, kind, place):
    replace_registry(tmp_path / place, request.getfixturevalue(kind))
    assert fetch() == PUBLISHED


@pytest.mark.parametrize("file", ["config.toml", "config"])
def test_a_project_that_vendors_the_crate_is_left_unchanged(project, file):
    write_crate(project / "vendor/yscv-model")
    replace_registry(project / ".cargo", 'directory = "vendor"', file=file)
    (project / "Cargo.toml").write_text('[package]\nname = "theirs"\n[lib]\npath = "lib.rs"\n')
    before = sorted(project.rglob("*"))
    assert fetch() == PUBLISHED
    assert sorted(project.rglob("*")) == before


def test_a_project_that_vendors_only_other_crates_is_passed_over(tmp_path, project, mirror):
    replace_registry(tmp_path / "home", mirror)
    replace_registry(project / ".cargo", 'directory = "../nothing"', "theirs")
    assert fetch() == PUBLISHED


@pytest.mark.parametrize("kind", ["mirror", "vendored"])
def test_a_version_that_the_registry_lacks_is_named(request, tmp_path, kind):
    replace_registry(tmp_path / "home", request.getfixturevalue(kind))
    with pytest.raises(NoVerdictError, match=r"has no yscv-model 9\.1\.1\n.*vendored folder"):
        fetch("9.1.1")


def test_a_version_without_the_file_is_refused(tmp_path, vendored):
    replace_registry(tmp_path / "home", vendored)
    (tmp_path / "vendor/yscv-model/src/tcp_transport.rs").unlink()
    with pytest.raises(NoVerdictError, match=r"9\.1\.0 has no src/tcp_transport\.rs"):
        fetch()


def test_a_vendored_copy_of_the_pinned_version_is_checked(tmp_path, vendored):
    replace_registry(tmp_path / "home", vendored)
    write_crate(tmp_path / "vendor/older", rust_source.VERSION)
    with pytest.raises(NoVerdictError, match=r"older/src/tcp_transport\.rs is not the published"):
        fetch(rust_source.VERSION)


@pytest.mark.parametrize("version", ["0.1.11", "10.0.0", "1.0.0-rc.1"])
def test_an_exact_version_is_a_name(version):
    assert built_in(f"rust@{version}") == Implementation(f"rust@{version}")


@pytest.mark.parametrize(
    "version", ["", "latest", "0.1", "^0.1.11", "v0.1.11", "0.01.1", "0.1.1+a", "0.1.1\n", "../x"]
)
def test_any_other_version_is_refused(version):
    with pytest.raises(NoVerdictError, match="is not an exact version"):
        built_in(f"rust@{version}")


def test_only_rust_has_versions():
    assert built_in("go@1.0.0") is None


def check_prepared(implementation, flag, origin, content):
    prepared = prepare(implementation, flag, print)
    assert prepared.name == implementation.name
    assert Path(prepared.command[0]).read_bytes() == content
    assert prepared.source == {"origin": origin, "sha256": hashlib.sha256(content).hexdigest()}
    assert prepare(prepared, "no such file", pytest.fail) == prepared


def test_a_version_ignores_the_flag_and_is_fetched_once(request, tmp_path, vendored):
    replace_registry(tmp_path / "home", vendored)
    version = built_in(f"rust@{VERSION}")
    fetch()
    (tmp_path / "vendor").rename(tmp_path / "gone")
    # The fake rustc is installed after the fetch, because cargo needs the real rustc.
    request.getfixturevalue("copying_compiler")
    check_prepared(version, "no such file", f"yscv-model {VERSION}", PUBLISHED)


@pytest.mark.usefixtures("copying_compiler")
@pytest.mark.parametrize("name", ["rust", "mine", "java"])
def test_the_rust_source_flag_applies_to_rust_and_the_config_key_to_its_own_entry(name):
    for source in ("flag", "key"):
        Path(source).mkdir()
        Path(source, "tcp_transport.rs").write_text(source)
    source = "flag" if name == "rust" else "key"
    implementation = Implementation(name, rust_source=None if name == "rust" else "key")
    origin = str(Path.cwd() / source / "tcp_transport.rs")
    check_prepared(implementation, "flag", origin, source.encode())


@pytest.mark.parametrize("path", ["missing", ".", "x" * 5000], ids=["missing", "empty", "long"])
def test_a_missing_source_is_named(path):
    with pytest.raises(NoVerdictError) as raised:
        prepare(Implementation("mine", rust_source=path), None, print)
    assert raised.value.cause == f"there is no tcp_transport.rs at {path}"
