"""`[tool.relight.run]`."""

import json

import pytest

SHOW = ("sh", "-c", 'echo "$_RELIGHT_COMMAND"')


def settings(project, *options, **more):
    result = project.relight("run", *options, *SHOW, **more)
    assert result.returncode == 0, result.stderr
    told = json.loads(result.stdout)
    return told["policy"], told["snapshot_every"], told["resumes"]


def test_the_nearest_table_gives_defaults_and_the_command_line_outranks_it(project):
    table = '[tool.relight.run]\r\non-bad-batch = "skip"\r\nsnapshot_every = 7\r\nresume = true\r\n'
    (project.path / "pyproject.toml").write_text(table, encoding="utf-8-sig")
    project.write('[tool.relight]\non-bad-batch = "warn"\n', "inner/pyproject.toml")
    assert settings(project, cwd=project.path / "inner") == ("skip", 7, True)
    assert settings(project, "--on-bad-batch=stop", "--no-resume") == ("stop", 7, False)


def test_the_keys_of_jobs_keep_their_meaning(project):
    project.write("[tool.relight]\nmax-restarts = 9\n[tool.relight.run]\nsnapshot-every = 7\n", "pyproject.toml")
    script = project.relight("job", "submit", "--dry-run", "--gpus=0", "--no-resume", "true").stdout
    assert ("--max-restarts=9" in script, "--no-resume" in script) == (True, True)


@pytest.mark.parametrize("command", ["run", "job submit"])
@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("on-bad-bach = 'skip'", "[tool.relight.run] has no setting on-bad-bach. Is it on-bad-batch?"),
        ("on-bad-batch = 'drop'", "[tool.relight.run] on-bad-batch: 'drop' is not one of"),
        ("snapshot-every = 0", "[tool.relight.run] snapshot-every: 0 is not in the range"),
        ("hang-timeout = [1]", "hang-timeout must be a string or a number"),
        ("dir = 'here'", "has no setting dir"),
        ("resume =", "pyproject.toml is not valid TOML"),
    ],
)
def test_a_mistake_is_named_and_nothing_starts(project, command, line, said):
    project.write(f"[tool.relight.run]\n{line}\n", "pyproject.toml")
    result = project.relight(*command.split(), "true")
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr
    assert not (project.path / "relight-runs").exists()


def test_another_tools_broken_file_is_no_obstacle(project):
    project.write("[tool.other\n", "pyproject.toml")
    assert settings(project) == ("stop", None, False)
