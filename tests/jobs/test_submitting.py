import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from relight.cli.main import main
from relight.jobs.backends.slurm import commands
from relight.jobs.backends.slurm.reasons import NEVER, reason_in_words, why_impossible
from relight.jobs.job import Job, State
from relight.jobs.logs import read_log, tail
from relight.jobs.request import Resources, parse_duration_s, parse_memory_mib
from relight.jobs.status import status_of
from relight.record.config import Program
from relight.record.start import start_run
from relight.util.errors import CommandError

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1-job"


@pytest.fixture
def call(project, monkeypatch):
    """In this process, and on a machine without Slurm."""
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("PATH", str(project.path / "absent"))
    project.write("")
    return lambda *words: CliRunner().invoke(main, ["job", *words], catch_exceptions=False)


def test_a_dry_run_prints_the_script_with_the_projects_defaults(call, project, monkeypatch):
    settings = 'on = "slurm"\ngpus = 4\ntime = "2h"\nsbatch = ["--qos=high"]\npartition = "a"\nmax_restarts = 9'
    project.write(f"[tool.relight]\n{settings}", "pyproject.toml")
    project.write("[project]\nname = 'inner'", "inner/pyproject.toml")
    monkeypatch.chdir(project.path / "inner")
    script = call("submit", "--dry-run", "--nodes=2", "--partition=b", "--memory=64G", "-m", "pkg", "--nodes=5").stdout
    directives = {line.removeprefix("#SBATCH ") for line in script.splitlines()}
    assert {"--nodes=2", "--gres=gpu:4", "--time=02:00:00", "--partition=b", "--mem=65536M", "--qos=high"} <= directives
    assert {"--requeue", "--open-mode=append", "--signal=B:USR1@180"} <= directives
    assert script.endswith(" --max-restarts=9 --nproc=4 -m pkg --nodes=5\n")
    assert "#SBATCH" not in call("submit", "--dry-run", "--on=local", "--gpus=0", "-m", "pkg").stdout
    assert not list(project.path.rglob("relight-runs"))


@pytest.mark.parametrize(
    ("settings", "words", "said"),
    [
        ("", ["submit", "absent.py"], "cannot run absent.py: no such file"),
        ("", ["submit", "--nodes=2", "train.py"], "--nodes is for a cluster: add --on slurm"),
        ("", ["submit", "--on=slurm", "train.py"], "sbatch is not on the PATH"),
        ("", ["submit", "--on=slurm", "--time=soon", "train.py"], "'soon' is not a time"),
        ("", ["submit", "--on=slurm", "--memory=64", "train.py"], "write it with a unit"),
        ("", ["submit", "--on=slurm", "--sbatch=--array=1-9", "train.py"], "cannot follow a job that has it"),
        ("", ["submit", "--on=slurm", "--sbatch=--qos=a\ntouch x", "train.py"], "on one line"),
        ("", ["submit", "--on=slurm", "--partition=a\ntouch x", "train.py"], "on one line"),
        ("", ["submit", "--hang-timeout=nan", "train.py"], "--hang-timeout must be a number"),
        ("", ["submit", "--stage=/data", "train.py"], "not of the form s3://bucket/prefix"),
        ("", ["submit", "--stage-dir=/data", "train.py"], "there is no --stage"),
        ("", ["submit", "--requirements=absent.txt", "train.py"], "cannot read absent.txt"),
        ("", ["submit", "--container=docker://a", "train.py"], "apptainer pull"),
        ("", ["submit", "--container=train.py", "train.py"], "needs apptainer on the PATH"),
        ("", ["submit", "--dir=train.py", "train.py"], "cannot write to train.py"),
        ("gpu = 1", ["submit", "train.py"], "pyproject.toml: [tool.relight] has no setting gpu. Is it gpus?"),
        ("gpus = 1.5", ["submit", "train.py"], "pyproject.toml: [tool.relight] gpus: '1.5' is not a number"),
        ("gpus = true", ["submit", "train.py"], "gpus must be a string or a number"),
        ("gpus = ", ["submit", "train.py"], "pyproject.toml is not valid TOML"),
        ("", ["status", "17"], "there is no job 17"),
        ("", ["cancel", "../x"], "there is no job ../x"),
        ("", ["logs", ""], "there is no job"),
    ],
)
def test_a_wrong_call_names_the_cause_and_leaves_no_run(call, project, settings, words, said):
    project.write(f"[tool.relight]\n{settings}", "pyproject.toml")
    result = call(*words)
    assert result.exit_code == 2
    assert said in result.output
    assert not list(project.path.rglob("run.json"))


def test_a_job_of_the_first_format_is_read_also_where_slurm_is_not(call, project):
    shutil.copytree(FIXTURE, "relight-runs/train-1")
    said = call("status", "4711").stdout
    assert said.startswith("job 4711: interrupted (slurm, 2 nodes, 4 GPUs each, 1 requeue)\n  It was cancelled.\n")
    assert "The mirror s3://bucket/runs/one has step 3." in said
    assert call("status").stdout.splitlines()[1].split()[:2] == ["4711", "interrupted"]
    start_run(Program(name="train.py"), Path("relight-runs/train-1"))
    assert json.loads(call("status", "4711", "--json").stdout)["status"] == "interrupted"
    (project.path / "relight-runs/train-1/jobs/1/job.json").write_text('{"format": 2}')
    assert "upgrade relight" in call("status", "train-1").output


@pytest.mark.parametrize("name", ["job.json", "handle.json", "state.json", "node-0.json"])
def test_no_damaged_field_ends_in_a_traceback(call, project, name):
    shutil.copytree(FIXTURE, "run")
    file = project.path / "run/jobs/1" / name
    whole = json.loads(file.read_text())
    for tree in (whole, *(each for each in whole.values() if isinstance(each, dict))):
        for key, sound in list(tree.items()):
            for tree[key] in (None, -1, 1.5, "local", "\0\ud800", [1], {"a": 1}):
                file.write_text(json.dumps(whole))
                assert {call("status", "run").exit_code, call("status", "run", "--json").exit_code} <= {0, 2}
            tree[key] = sound


def test_times_and_sizes():
    times = {"90": 5400, "1:30": 90, "12:00:00": 43200, "2-12": 216000, "1-0:30": 88200, "1.5h": 5400, "1d12h": 129600}
    assert {text: parse_duration_s(text) for text in times} == times
    sizes = {"64G": 65536, "1.5 GiB": 1536, "800m": 800, "64000": 64000, "0": 0}
    assert {text: parse_memory_mib(text) for text in sizes} == sizes
    for text in ("", "-1", "1e9", "1:2:3:4", "٣"):
        for parse in (parse_duration_s, parse_memory_mib):
            with pytest.raises(CommandError):
                parse(text)


@pytest.mark.parametrize(
    ("code", "words", "is_never"),
    [
        ("QOSMaxGRESPerUser", "at a limit on what may run at once", False),
        ("AssocGrpGRESRunMinutes", "at a limit on what may run at once", False),
        ("AssocGrpBillingMinutes", "too little of its time left", False),
        ("QOSMaxWallDurationPerJobLimit", "more than your account or QOS allows one job", True),
        ("DependencyNeverSatisfied", "has not ended as required", True),
        ("ReqNodeNotAvail, Reserved for maintenance", "shorter --time", False),
        ("ReqNodeNotAvail, UnavailableNodes:n[1-2]", "down, drained", False),
        ("SomethingNew", "Slurm holds it back. (SomethingNew)", False),
    ],
)
def test_reasons_that_the_test_cluster_cannot_give(monkeypatch, code, words, is_never):
    monkeypatch.setattr(
        commands, "call", lambda *_, **__: f"7|PENDING|N/A||1:00|UNLIMITED|main|0|N/A|train-1|{code}|\n"
    )
    said = reason_in_words(commands.queued_jobs()["7"])
    assert words in said
    assert said.startswith(NEVER) == is_never


def test_a_request_is_held_against_each_kind_of_node(monkeypatch):
    lines = [
        "cpu*|128|512000|infinite|1-infinite|(null)",
        "gpu|32|256000|1-00:00:00|1-2|gpu:a100:2(S:0,1),gpu:v100:2(S:1),shard:8",
        *["gpu|64|256000|1-00:00:00|1-2|gpu:h100:8(S:0-1)"] * 3,
    ]
    monkeypatch.setattr(commands, "call", lambda *_, **__: "\n".join(lines))
    machines = commands.sinfo_rows()
    assert [each.gpus for each in machines] == [0, 4, 8, 8, 8]
    assert why_impossible(Resources(gpus=1), machines).endswith("have at most 0. It would fit partition gpu")
    assert why_impossible(Resources(gpus=1, partition="cpu,gpu"), machines) is None
    assert why_impossible(Resources(gpus=8, nodes=4, partition="gpu"), machines).endswith("has 3 of that size")
    assert why_impossible(Resources(gpus=8, nodes=3, partition="gpu"), machines).endswith("allows a job 2")


@pytest.mark.parametrize(
    ("has_offset", "last_start", "cause"),
    [
        (True, "training\n", "killed"),
        (True, "the script prints: part 2 of this job.\n", "killed"),
        (True, "*** JOB 4711 CANCELLED AT 10:00 DUE TO TIME LIMIT ***\nsaving the state of this job.\n", "time-limit"),
        (False, "training\n", "killed"),
        (False, "*** JOB 4711 CANCELLED AT 10:00 DUE TO TIME LIMIT ***\n", "time-limit"),
    ],
)
def test_a_job_that_slurm_has_forgotten_is_judged_by_its_last_start(
    tmp_path, monkeypatch, has_offset, last_start, cause
):
    monkeypatch.setattr(commands, "call", lambda *_, **__: "")
    job = Job(shutil.copytree(FIXTURE, tmp_path / "run") / "jobs/1")
    first_start = "slurmstepd: error: Detected 1 oom-kill event(s)\n"
    job.log.write_text(f"{first_start}relight: start 2 of this job.\n{last_start}")
    job.write_state(State(starts=2, log_offset=len(first_start) if has_offset else None))
    assert status_of(job).scheduler.cause == cause


def test_a_back_end_of_a_later_release_is_named_and_not_listed(call):
    header = shutil.copytree(FIXTURE, Path("relight-runs/train-1")) / "jobs/1/job.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"on": "later"}))
    assert "names a back end that this relight lacks: 'later'" in call("status", "4711").output
    assert call("status", "--json").stdout == "[]\n"


def test_a_log_that_cannot_be_read_is_named(call):
    shutil.copytree(FIXTURE, "relight-runs/train-1")
    log = Path("relight-runs/train-1/jobs/1/job.log")
    log.unlink(missing_ok=True)
    log.mkdir()
    result = call("logs", "4711")
    assert (result.exit_code, result.output) == (2, f"relight: cannot read {log}: it is not a plain file\n")


def test_a_log_is_read_through_its_rotation_and_cut_between_lines(tmp_path):
    log = tmp_path / "output.log"

    def write():
        yield True
        log.write_text("first\n")
        yield True
        with log.open("a") as file:
            file.write("second\n")
        log.rename(f"{log}.1")
        log.write_text("third\n")
        yield False

    assert b"".join(read_log(log, write().__next__)) == b"first\nsecond\nthird\n"
    assert [tail(log, size) for size in (12, 13, 100)] == ["third\n", "second\nthird\n", "first\nsecond\nthird\n"]
