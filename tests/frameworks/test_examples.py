"""The examples, run as their docstrings say, on a tiny DistilBERT."""

import json
import runpy
import string
import sys
import tempfile

import pytest
from safetensors.torch import load_file

from support.commands import CHECKOUT
from support.frameworks import PRELOADED
from support.kernel import kernel_environment, local_kernel
from support.protected import assert_same

nbformat, NotebookClient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient").NotebookClient
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

EXAMPLES = CHECKOUT / "examples"
KILLED_ONCE = """
import os, pathlib, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

steps, marker = [], pathlib.Path("killed")

def die(*_):
    steps.append(None)
    if len(steps) == 9 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)

register_optimizer_step_post_hook(die)
sys.path.insert(0, os.path.dirname(sys.argv[1]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def tiny(frameworks, tmp_path_factory):
    from transformers import DistilBertConfig, DistilBertModel, DistilBertTokenizer

    folder, letters = tmp_path_factory.mktemp("tiny"), string.ascii_lowercase
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    DistilBertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    config = DistilBertConfig(vocab_size=len(words), dim=8, hidden_dim=8, n_layers=1, n_heads=2)
    DistilBertModel(config).save_pretrained(folder)
    return folder


@pytest.mark.preload(*PRELOADED)
@pytest.mark.parametrize("framework", ["trainer", "lightning", "accelerate"])
def test_bad_batches_and_a_kill(framework, project, tiny, protect, choose_device, monkeypatch):
    from transformers import AutoModelForSequenceClassification

    example = [EXAMPLES / f"with_{framework}.py", "--model", tiny, "--bad-label"]
    # The runs that need no process of their own are made here, where the libraries are imported already.
    choose_device("cpu")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", list(map(str, example)))
    protected = protect()
    with pytest.raises(IndexError) as failure:
        runpy.run_path(sys.argv[0])
    report = protected.shutdown(failure.value)
    (incident,) = report.incidents
    assert (incident.cause, incident.samples) == ("label-out-of-range", [17])
    folder = report.message.partition("from_pretrained('")[2].partition("'")[0]
    rescued, facts = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert (rescued.num_labels, any(facts.values())) == (3, False)

    del failure
    choose_device("cpu")
    sys.argv += ["--nan", "--output", "whole"]
    protected = protect("skip")
    runpy.run_path(sys.argv[0])
    skipped = {(each.cause, *each.samples) for each in protected.incidents}
    assert skipped == {("label-out-of-range", 17), ("non-finite", 40)}

    skipping = ["run", "--on-bad-batch", "skip", "--snapshot-every", "4"]
    resumed = project.relight(*skipping, project.write(KILLED_ONCE), *example, "--nan", "--resumable")
    assert resumed.returncode == 0, resumed.stderr
    assert "resuming from step 8" in resumed.stderr
    report = project.report()
    assert (report["status"], report["steps"], report["restarts"]) == ("finished", 12, 1)
    assert {(each["cause"], *each["samples"]) for each in report["incidents"] if each["action"] == "skipped"} == skipped
    assert_same(*(load_file(project.path / name / "model.safetensors") for name in ("topics-model", "whole")))


@pytest.mark.accelerator
def test_the_notebook(tmp_path, accelerator_type):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    restart = next(number for number, cell in enumerate(notebook.cells) if "restart" in cell.metadata.get("tags", ()))
    setup = [cell for cell in notebook.cells if "setup" in cell.metadata.get("tags", ())]

    def execute(cells):
        part = nbformat.v4.new_notebook(cells=cells)
        with tempfile.TemporaryDirectory() as scratch:
            client = NotebookClient(part, local_kernel(scratch), timeout=180, shutdown_kernel="immediate")
            client.execute(cwd=str(tmp_path), env=kernel_environment(scratch, accelerator_type), cleanup_kc=True)
        return json.dumps([cell.get("outputs") for cell in part.cells])

    before = execute(notebook.cells[:restart])
    after = execute(setup + notebook.cells[restart:])
    assert "It comes from sample 700 of the dataset" in before
    assert "image/svg+xml" in before
    assert "restored model and optimizer from step" in after
    accuracies = [text.rpartition("accuracy ")[2][:5] for text in (before, after)]
    assert accuracies[0] == accuracies[1]
    assert float(accuracies[0]) > 0.9
