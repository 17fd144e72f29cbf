import json
import math
import os
import re
import shutil
from html.parser import HTMLParser

import pytest
import torch

from relight.incidents.incident import Incident
from relight.record.config import Program
from relight.record.metrics import StepRow, StepWriter, read_steps
from relight.record.start import start_run
from relight.report.plot import steps_svgs

MARKUP = "</pre><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">{{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values_of(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


@pytest.fixture
def journal(project):
    return start_run(Program(name="<b>train.py"), project.path / "relight-runs" / "train-1")


@pytest.fixture
def failed_run(journal):
    for rank in range(2):
        writer = StepWriter(journal.folder, rank)
        for step in range(1, 301):
            loss = math.nan if step == 40 else math.inf if step == 41 else 100 / step
            writer.add(StepRow(step, step_s=0.03, loss=loss, host_process=2**28, device_allocated=step * 2**20))
        writer.close()
    for step in (40, 41):
        journal.incident(Incident(cause="non-finite", action="skipped", step=step, summary="The loss is nan."))
    journal.incident(Incident(cause="killed", step=150))
    journal.restarted(None)
    journal.incident(Incident(cause="exception", step=300, summary=f"{MARKUP}\udcff", advice=[MARKUP]))
    journal.stepped(300)
    journal.ended("failed", 1)
    log = f"10%\r50%\r100%\r\n\x1b[31mred\x1b[0m\npassword=hunter2hunter2\n{MARKUP}\n"
    journal.folder.output.write_bytes(b"old line\n" * 50_000 + log.encode() + b"\xff\x00")


def check(page):
    names = [tag for tag, _ in page.tags]
    assert not {"script", "img", "b", "link"} & set(names)
    assert not page.values_of("src") + page.values_of("href")
    assert page.text.count(MARKUP) == 3
    assert names.index("article") < names.index("svg")
    assert re.findall(r"at step (\d+)", page.text)[:4] == ["300", "40", "150", "41"]
    assert [label.split(",")[0] for label in page.values_of("aria-label")[1:]] == ["Loss", "Step time", "Device memory"]
    assert page.values_of("data-action") == ["skipped", "skipped", "restarted", "stopped"] * 4
    assert "old line\n100%\nred\n" in page.text
    assert "hunter2" not in page.text
    assert names.count("tr") == 3


def test_the_page_has_the_incident_first_and_keeps_text_as_text(project, failed_run):
    result = project.relight("report", "--html", "page.html", "--json")
    assert json.loads(result.stdout)["status"] == "failed"
    check(Page((project.path / "page.html").read_text()))
    assert (project.path / "page.html").stat().st_size < 100_000


@pytest.mark.slow
def test_chromium_shows_the_same_and_runs_nothing(project, failed_run):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("this needs Chromium")
    project.relight("report", "--html", "page.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += f" disable-sync dump-dom user-data-dir=profile{' no-sandbox' * (os.geteuid() == 0)}"
    result = project.call([chromium, *(f"--{flag}" for flag in flags.split()), (project.path / "page.html").as_uri()])
    check(Page(result.stdout))
    assert "<title>relight-runs/train-1: &lt;b&gt;train.py failed after 300 steps" in result.stdout


def test_a_run_without_steps_has_a_page_too(project, journal):
    assert project.relight("report", "--html", "page.html").returncode == 0
    assert "No step has been recorded." in (project.path / "page.html").read_text()


def test_the_page_has_a_default_name(project, journal):
    result = project.relight("report", "--html", "--json")
    assert (result.stderr, result.stdout[0]) == ("relight: wrote relight-report.html\n", "{")
    assert "No step has been recorded." in (project.path / "relight-report.html").read_text()


def test_a_file_that_cannot_be_written_is_a_wrong_call(project, journal):
    result = project.relight("report", "--html", "absent/page.html")
    assert result.returncode == 2
    assert result.stderr == "relight: cannot write absent/page.html: No such file or directory\n"


@pytest.mark.parametrize("fused", [False, True])
def test_the_learning_rate_and_the_gradient_norm_are_recorded_and_plotted(protect, device, fused):
    protected = protect()
    model = torch.nn.Linear(3, 1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.25, fused=fused)
    for _ in range(22):
        model(torch.tensor([2.0, 4.0, 2.0], device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    rows = read_steps(protected.folder)
    norms = [row.gradient_norm for row in rows if not math.isnan(row.gradient_norm)]
    assert (len(norms) >= 2, {row.learning_rate for row in rows}) == (True, {0.25})
    assert norms == pytest.approx([5] * len(norms))
    assert "Loss; Learning rate; Gradient norm" in steps_svgs(protected.folder)[0]


def test_a_resume_and_a_rollback_are_marked_however_many_skips_follow(journal):
    writer = StepWriter(journal.folder, 0)
    for step in range(1, 500):
        writer.add(StepRow(step, loss=1 / step))
    writer.close()
    journal.resumed(10)
    journal.incident(Incident(cause="divergence", action="rolled-back", step=20))
    for step in range(30, 400):
        journal.incident(Incident(cause="non-finite", action="skipped", step=step))
    assert set(Page(steps_svgs(journal.folder)[0]).values_of("data-action")) == {"resumed", "rolled-back", "skipped"}
