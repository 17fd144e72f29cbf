import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest

from relight.jobs.index import find_job
from relight.jobs.runner.mirror_sync import MirrorSync
from relight.record.checkpoint.manifest import list_checkpoints
from relight.record.checkpoint.room import before_divergence
from relight.record.folder import RunFolder
from relight.s3.location import Location
from relight.s3.mirror import Mirror
from support.commands import CHECKOUT, Project
from support.jobs import TRAINING, WAITING, last_weights
from support.private import saving_every


@pytest.mark.slow
def test_a_run_goes_on_from_the_mirror_when_its_machine_is_lost(jobs, project, minio, uninterrupted, tmp_path_factory):
    bucket = minio.new_bucket()
    url, often = f"s3://{bucket}/runs/one", {**saving_every(2), "AWS_MAX_ATTEMPTS": "1"}
    job = jobs.submit("--mirror", url, "--snapshot-every=1", project.write(TRAINING), env=often)
    jobs.wait(job, lambda status: (status["mirror"]["step"] or 0) >= 1)
    minio.kill()
    try:
        steps = jobs.wait(job, lambda status: status["mirror"]["problem"])["steps"]
        assert "Mirroring fails: cannot reach" in jobs.call("status", job).stdout
    finally:
        minio.start()
    jobs.wait(job, lambda status: status["mirror"]["step"] > steps + 2)
    assert jobs.log(job).count("cannot mirror") == 1
    os.killpg(find_job(job).read_handle().process["pid"], signal.SIGKILL)
    jobs.wait_for_end(job, "failed")
    shutil.rmtree(project.path / "relight-runs")

    by_hand = Project(tmp_path_factory.mktemp("by-hand"))
    assert by_hand.relight("stage", url, "run").returncode == 0
    assert not (by_hand.path / "run").stat().st_mode & 0o077
    report = by_hand.report("run")
    assert (report["status"], report["checkpoint"]["exact"]) == ("interrupted", True)
    assert by_hand.relight("run", "--dir=run", by_hand.write("")).returncode == 0

    index = json.load(minio.client.get_object(Bucket=bucket, Key="runs/one/mirror.json")["Body"])
    newest, older = index["checkpoints"]
    minio.client.put_object(Bucket=bucket, Key=f"runs/one/checkpoints/{newest['name']}/model.safetensors", Body=b"x")
    job = jobs.submit("--mirror", url, "train.py")
    assert jobs.wait_for_end(job, "finished")["mirror"] == {"url": url, "step": 240, "problem": None}
    assert f"resuming from step {older['step']} " in jobs.log(job)
    assert last_weights(jobs.log(job)) == uninterrupted
    assert len({key.split("/")[3] for key in minio.keys(bucket) if "/checkpoints/" in key}) == 2
    assert "holds a finished run" in jobs.call("submit", "--mirror", url, "train.py", code=2).stderr


def test_a_prefix_that_cannot_serve_is_refused_before_the_job_waits(jobs, project, minio):
    bucket = minio.new_bucket({"data/checkpoints/1/theirs": b"kept"})
    call = ("submit", "--mirror", f"s3://{bucket}/data", project.write(WAITING))
    assert "holds other objects than a mirror's" in jobs.call(*call, code=2).stderr
    assert "does not accept" in jobs.call(*call, code=2, env={"AWS_SECRET_ACCESS_KEY": "wrong"}).stderr
    assert minio.keys(bucket) == ["data/checkpoints/1/theirs"]
    assert not (project.path / "relight-runs").exists()


def test_a_job_whose_data_is_missing_fails_before_training(jobs, project, minio):
    job = jobs.submit("--stage", f"s3://{minio.new_bucket()}/absent", project.write(WAITING), "go")
    (incident,) = jobs.wait_for_end(job, "failed")["incidents"]
    assert incident["summary"].startswith("Staging failed: s3://")
    assert "holds no objects" in incident["summary"]
    assert "waiting" not in jobs.log(job)


def test_a_job_waits_for_a_server_that_is_down_and_may_skip_the_checksums(jobs, project, minio, line):
    bucket = minio.new_bucket({"data/a": b"FIRST"})
    line.is_down, line.alter = True, lambda data: data.replace(b"FIRST", b"first")
    options = ("--gpus=0", "--stage", f"s3://{bucket}/data", "--no-verify")
    job = jobs.submit(*options, project.write(WAITING), "train.py", env={"AWS_MAX_ATTEMPTS": "2"})
    assert f"cannot reach {line.url}" in jobs.wait_for_reason(job, "trying again")["reason"]
    line.is_down = False
    jobs.wait_for_end(job, "finished")
    assert "1 checked by size only" in jobs.log(job)


def test_a_job_waits_for_its_mirror_and_drops_the_parts_of_a_killed_upload(project, minio, line, monkeypatch):
    bucket = minio.new_bucket()
    for key in ("one/checkpoints/3/model.safetensors", "one2/checkpoints/3/model.safetensors"):
        upload = minio.client.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
        minio.client.upload_part(Bucket=bucket, Key=key, UploadId=upload, PartNumber=1, Body=b"part")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    job = SimpleNamespace(spec=SimpleNamespace(mirror=f"s3://{bucket}/one"), run=RunFolder.create(project.path / "run"))
    line.is_down = True
    MirrorSync(job, print).fetch(lambda text: setattr(line, "is_down", "trying again" not in text))
    left = minio.client.list_multipart_uploads(Bucket=bucket)["Uploads"]
    assert [upload["Key"] for upload in left] == ["one2/checkpoints/3/model.safetensors"]


def test_a_checkpoint_that_a_divergence_has_discarded_leaves_the_mirror_too(project, minio):
    location = Location.parse(f"s3://{minio.new_bucket()}/one")
    run = RunFolder(shutil.copytree(CHECKOUT / "tests/fixtures/format-1-diverged", project.path / "run"))
    (mirror := Mirror(location)).join(run)
    ruined, good = list_checkpoints(run)[0][0], before_divergence(run)
    assert mirror.send(run) == ruined.step > good.step
    for later in list_checkpoints(run)[0]:
        if later.step > good.step:
            shutil.rmtree(later.path)
    assert mirror.send(run) == good.step
    assert mirror.fetch_newer(run, print) is None
