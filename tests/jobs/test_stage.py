import dataclasses
import hashlib
import http.server
import os
import random
import signal
import sys
import threading
import urllib.parse
from types import SimpleNamespace
from xml.sax.saxutils import escape

import pytest

from relight.s3 import outages
from relight.s3.bucket import store_config
from relight.s3.download import PIECE_BYTES, Download
from relight.s3.failures import Unreachable
from relight.s3.location import S3Object
from relight.s3.settings import find_settings
from relight.s3.targets import STAGING_DIR
from relight.util.errors import CommandError
from support.commands import RELIGHT, wait_until
from support.services.minio import KEY, SECRET, Minio

MIB = 1 << 20
ANONYMOUS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
# As between two nodes under Lustre's localflock or NFS's nolock: everybody gets the lock.
WITHOUT_FLOCK = "import fcntl; fcntl.flock = fcntl.lockf = lambda *_: None; from relight.cli.main import main; main()"


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stage(project, *arguments, code=0, **variables):
    result = project.relight("stage", *arguments, env=variables)
    assert (result.returncode, result.stdout) == (code, ""), result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def large(minio_server, network):
    """A bucket with an object of two whole pieces and a short one, and that object's content."""
    content = random.Random(0).randbytes(2 * PIECE_BYTES + 1000)
    with network.entered():
        return minio_server.new_bucket({"data/large": content}), content


def test_more_than_one_page_arrives_and_only_changes_are_fetched_again(project, minio):
    objects = {f"part-{number % 7}/{number}.txt": b"%d" % number for number in range(2500)}
    bucket = minio.new_bucket({"data2/other": b"another prefix"})
    minio.put_many(bucket, {f"data/{name}": content for name, content in objects.items()})
    assert "2500 downloaded" in stage(project, f"s3://{bucket}/data")
    assert files_in(project.path / "data") == objects
    assert not (project.path / "data" / STAGING_DIR).exists()

    objects["part-1/1.txt"] = b"X"
    minio.client.put_object(Bucket=bucket, Key="data/part-1/1.txt", Body=b"X")
    (project.path / "data/part-2/2.txt").write_bytes(b"?")
    (project.path / "data/part-3/3.txt").unlink()
    os.utime(project.path / "data/part-4/4.txt")
    (project.path / "data/mine").write_bytes(b"kept")
    assert "3 downloaded (0.0 MiB), 2497 unchanged" in stage(project, f"s3://{bucket}/data/", "data")
    assert files_in(project.path / "data") == objects | {"mine": b"kept"}


def test_odd_names_markers_and_every_kind_of_etag(project, minio):
    names = ["a b", 'it\'s "so"', "$(touch x)", "50%25+#?*[1]~", "é/ü", "-rf", "back\\slash", "empty"]
    objects = {name: b"" if name == "empty" else name.encode() for name in names}
    bucket = minio.new_bucket({"d/": b"", "d/hollow/": b"", **{f"d/{n}": each for n, each in objects.items()}})
    for name, parts in {"even": [b"a" * 5 * MIB, b"b"], "uneven": [b"a" * 5 * MIB, b"b" * 6 * MIB, b"c"]}.items():
        minio.put_in_parts(bucket, f"d/{name}", parts)
        objects[name] = b"".join(parts)
    assert "size only" not in stage(project, f"s3://{bucket}/d", "o ut")
    assert files_in(project.path / "o ut") == objects

    minio.client.put_object(Bucket=bucket, Key="kms", Body=b"encrypted", ServerSideEncryption="aws:kms")
    assert "1 checked by size only" in stage(project, f"s3://{bucket}/kms", "one")
    assert files_in(project.path / "one") == {"kms": b"encrypted"}


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_download_goes_on_where_it_was(project, line, large, ending):
    bucket, content = large
    line.stall_after_bytes = len(content) - MIB
    process = project.start([*RELIGHT, "stage", f"s3://{bucket}/data"])
    notes = wait_until(lambda: line.stalled.is_set() and list(project.path.glob("data/*/*.pieces")), "a piece is in")
    wait_until(notes[0].read_text, "it is noted")
    process.send_signal(ending)
    assert ("goes on from there" in project.finish(process).stderr) == (ending == signal.SIGINT)
    assert not (project.path / "data/large").exists()

    missing = set(range(0, len(content), PIECE_BYTES)) - set(map(int, notes[0].read_text().split()))
    missing_bytes = sum(len(content[start : start + PIECE_BYTES]) for start in missing)
    line.go_on.set()
    assert f"1 downloaded ({missing_bytes / MIB:.1f} MiB)" in stage(project, f"s3://{bucket}/data")
    assert files_in(project.path / "data") == {"large": content}


def test_two_at_once_fetch_it_once_also_without_flock(project, line, large):
    bucket, content = large
    line.stall_after_bytes = 2 * MIB
    both = [project.start([sys.executable, "-c", WITHOUT_FLOCK, "stage", f"s3://{bucket}/data"]) for _ in range(2)]
    wait_until(lambda: b"".join(line.requests).count(b"list-type") == 2, "both have asked for the listing")
    line.go_on.set()
    assert [project.finish(each).returncode for each in both] == [0, 0]
    assert files_in(project.path / "data") == {"large": content}
    assert line.passed_bytes < 1.1 * len(content)


def test_a_server_that_goes_away_is_named_and_nothing_is_lost(project, minio, line, large):
    bucket, content = large
    line.stall_after_bytes = 2 * MIB
    process = project.start([*RELIGHT, "stage", f"s3://{bucket}/data"], env={"AWS_MAX_ATTEMPTS": "2"})
    wait_until(line.stalled.is_set, "the download is under way")
    minio.kill()
    line.go_on.set()
    try:
        result = project.finish(process)
        again = stage(project, f"s3://{bucket}", code=1, AWS_MAX_ATTEMPTS="1", **minio.variables)
    finally:
        minio.start()
    assert result.returncode == 1
    assert result.stderr.startswith(f"relight: cannot reach {line.url}: ")
    assert again == f"relight: cannot reach http://127.0.0.1:{minio.port}: connection refused\n"
    assert not (project.path / "data/large").exists()
    stage(project, f"s3://{bucket}/data")
    assert files_in(project.path / "data") == {"large": content}


def test_damage_on_the_way_is_caught(project, minio, line):
    bucket = minio.new_bucket({"once": b"FIRST", "always": b"SECOND"})
    minio.put_in_parts(bucket, "parts", [b"a" * 5 * MIB, b"SECOND"])
    first = iter([b"first"])

    def damage(data):
        data = data.replace(b"SECOND", b"second")
        return data.replace(b"FIRST", next(first, b"FIRST")) if b"FIRST" in data else data

    line.alter = damage
    said = stage(project, f"s3://{bucket}", "data", code=1)
    assert "'always': it does not match its ETag" in said
    assert "'parts': it does not match its ETag" in said
    assert files_in(project.path / "data") == {"once": b"FIRST"}
    assert "2 checked by size only" in stage(project, "--no-verify", f"s3://{bucket}", "data")


@pytest.mark.parametrize(
    ("url", "variables", "code", "words"),
    [
        ("s3://{}/dat", {}, 1, "holds no objects"),
        ("s3://{}/hollow", {}, 1, "holds no objects"),
        ("s3://absent/data", {}, 1, "there is no bucket absent on http://127.0.0.1"),
        (
            "s3://{}/data",
            {"AWS_SECRET_ACCESS_KEY": "not-the-secret"},
            1,
            "AWS_SECRET_ACCESS_KEY: SignatureDoesNotMatch",
        ),
        ("s3://{}/data", {"AWS_ACCESS_KEY_ID": "nobody"}, 1, "does not accept the credentials"),
        ("s3://{}/data", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, 1, "and none were found"),
        ("s3://{}/data", {"AWS_PROFILE": "absent"}, 1, "profile (absent) could not be found"),
        ("s3://{}/data", {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, 1, "must begin with https://"),
        ("s3://{}/../x", {}, 2, "`..`"),
        ("https://127.0.0.1/{}", {}, 2, "not of the form s3://bucket/prefix"),
    ],
)
def test_a_wrong_call_is_explained_in_a_line(project, minio, url, variables, code, words):
    bucket = minio.new_bucket({"data/a": b"a", "hollow/": b""})
    said = stage(project, url.format(bucket), "out", code=code, **variables)
    assert words in said
    assert said.count("\n") == 1
    assert "not-the-secret" not in said
    assert not (project.path / "out").exists()


@pytest.mark.parametrize("section", ["", "s3 =\n  ", "s3api =\n  "])
def test_a_profile_gives_the_server_and_the_credentials(project, minio, home, monkeypatch, section):
    bucket = minio.new_bucket({"a": b"a"})
    (home / "aws-config").write_text(f"[profile lab]\n{section}endpoint_url = {minio.variables['AWS_ENDPOINT_URL']}\n")
    (home / "aws-credentials").write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    for name in minio.variables:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert find_settings().endpoint == minio.variables["AWS_ENDPOINT_URL"]  # Before any request could go astray.
    stage(project, f"s3://{bucket}")
    assert files_in(project.path / bucket) == {"a": b"a"}


def test_no_key_leads_out_of_the_folder(project, on_loopback):
    """MinIO refuses such keys, and Amazon does not. So this server is a stand-in."""
    good = {"fine": b"fine", "new\nline": b"new", "both/inner": b"inner"}
    bad = ["../escaped", "a/../../escaped", f"/{project.path}/escaped", "link/escaped", "both", f"{STAGING_DIR}/lock"]
    objects = {f"p/{name}": content for name, content in (good | dict.fromkeys([*bad, "n" * 300], b"bad")).items()}

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            key = urllib.parse.unquote(self.path.partition("?")[0]).removeprefix("/bucket").removeprefix("/")
            body = (
                objects[key] if key else f"<ListBucketResult>{''.join(map(entry, objects))}</ListBucketResult>".encode()
            )
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", f'"{hashlib.md5(body).hexdigest()}"')
            self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
            self.end_headers()
            self.wfile.write(body)

    def entry(key):
        facts = f"<Size>{len(objects[key])}</Size><ETag>{hashlib.md5(objects[key]).hexdigest()}</ETag>"
        return f"<Contents><Key>{escape(key)}</Key>{facts}<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"

    (project.path / "inside/data").mkdir(parents=True)
    (project.path / "inside/data/link").symlink_to(project.path)
    (project.path / "outside").write_bytes(b"mine")
    (project.path / "inside/data/fine").symlink_to(project.path / "outside")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        said = stage(project, "s3://bucket/p", "inside/data", code=1, AWS_ENDPOINT_URL=endpoint)
        server.shutdown()
    assert "7 objects of s3://bucket/p could not be staged" in said
    assert "'../escaped': its key is not a plain path inside the folder" in said
    assert files_in(project.path) == {"outside": b"mine"} | {f"inside/data/{n}": each for n, each in good.items()}


def test_objects_that_cannot_be_read_are_named_and_the_rest_arrive(project, minio, line):
    objects = {f"{number:02}": b"%d" % number for number in range(40)}
    bucket = minio.new_bucket()
    minio.put_many(bucket, objects)
    minio.make_public(bucket, listed=True, but=["01"])
    said = stage(project, f"s3://{bucket}", "data", code=1, **ANONYMOUS)
    assert "1 object of s3://" in said
    assert "'01': access to it is denied without credentials" in said
    assert files_in(project.path / "data") == {name: each for name, each in objects.items() if name != "01"}

    # MinIO archives nothing. Amazon's refusal differs in its code, which takes the room of the message here.
    refusal = b"<Code>AccessDenied</Code><Message>Access Denied.<"
    line.alter = lambda data: data.replace(refusal, b"<Code>InvalidObjectState</Code><Message>Archived<")
    assert "'01': it is archived" in stage(project, f"s3://{bucket}", "data", code=1, **ANONYMOUS)


def test_a_public_object_needs_no_listing(project, minio):
    bucket = minio.new_bucket({"data/public": b"a", "data/private": b"b"})
    minio.make_public(bucket, listed=False, keys=["data/public"])
    stage(project, f"s3://{bucket}/data/public", "data", **ANONYMOUS)
    assert files_in(project.path / "data") == {"public": b"a"}
    assert f"denies access to s3://{bucket}/data " in stage(project, f"s3://{bucket}/data", code=1, **ANONYMOUS)


def test_a_bucket_is_followed_to_its_region(project, on_loopback, tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"), region="eu-north-1")
    try:
        bucket = server.new_bucket()
        server.put_in_parts(bucket, "a", [b"a"])
        assert "size only" not in stage(project, f"s3://{bucket}", "data", **server.variables)
    finally:
        server.kill()
    assert files_in(project.path / "data") == {"a": b"a"}


def test_parts_may_have_gaps_in_their_numbers_and_the_requester_may_pay(project, minio, line):
    bucket, parts = minio.new_bucket(), [b"a" * 5 * MIB, b"b" * 6 * MIB, b"c"]
    minio.put_in_parts(bucket, "gaps", parts, numbers=[1, 3, 7])
    minio.put_in_parts(bucket, "no-first", parts, numbers=[2, 3, 4])
    stage(project, f"s3://{bucket}", "data", AWS_REQUEST_PAYER="requester")
    assert files_in(project.path / "data") == dict.fromkeys(["gaps", "no-first"], b"".join(parts))
    sent = b"".join(line.requests).lower()
    assert b"partnumber=1" in sent
    assert sent.count(b" http/1.1\r\n") == sent.count(b"\nx-amz-request-payer: requester")


def test_a_directory_bucket_gets_its_own_login_unless_a_server_is_named():
    name, named = "data--use1-az4--x-s3", find_settings()
    unnamed = dataclasses.replace(named, endpoint=None)
    cases = [(name, unnamed), (name, named), ("data", unnamed)]
    assert [store_config(*case).get("s3_express") for case in cases] == [True, None, None]


def test_a_piece_is_on_the_disk_before_a_note_or_a_name_vouches_for_it(tmp_path, monkeypatch):
    download = Download(S3Object("key", PIECE_BYTES + 3, "", 0), tmp_path / "target", tmp_path)
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, len(os.listdir(tmp_path)))))
    download.write(PIECE_BYTES, [memoryview(b"end")])
    assert (synced, len(os.listdir(tmp_path))) == ([(PIECE_BYTES + 3, 1)], 2)


@pytest.mark.parametrize(("attempts", "said"), [("", "^down, for 5 minutes$"), ("1", "^down$")])
def test_an_outage_is_not_waited_out_for_ever(monkeypatch, attempts, said):
    now = [0.0]

    def fail():
        now[0] += 20
        raise Unreachable("down")

    if attempts:
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", attempts)
    monkeypatch.setattr(outages, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=lambda _: None))
    with pytest.raises(CommandError, match=said):
        outages.outlasting_outages(fail, lambda _: None)
    assert now[0] == (20 if attempts else 320)
