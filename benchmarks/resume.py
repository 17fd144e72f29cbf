"""How long a resume takes late in an epoch, against early: from the command's start to the end of its first step.

python benchmarks/resume.py [--rounds 5] [--batch 10000] [--kinds loop Run ...]

A sample takes half a millisecond to load, so loading the 80,000 before batch 10,000 again would take 40 s.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HEAD = """
import os, signal, sys, time, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset

stop_at, workers, is_resume = int(sys.argv[1]), int(sys.argv[2]), "RESUME" in os.environ

class Data(Dataset):
    def __len__(self):
        return 8 * (int(sys.argv[3]) + 100)
    def __getitem__(self, index):
        if is_resume:
            time.sleep(0.0005)
        return {"x": torch.randn(4)}

class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}

def after_step(*_, steps=iter(range(1, 1 << 30))):
    if is_resume:
        print("stepped", time.time(), flush=True)
        os.killpg(0, signal.SIGKILL)
    if next(steps) == stop_at:
        os.kill(os.getpid(), signal.SIGTERM)

register_optimizer_step_post_hook(after_step)
model, loader = Net(4, 1), DataLoader(Data(), 8, shuffle=True, num_workers=workers)
"""
LOOP = """
optimizer = torch.optim.SGD(model.parameters())
{}
    model(**batch)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
"""
KINDS = {
    "loop": LOOP.format("for index, batch in enumerate(loader):"),
    "Run": LOOP.format("import relight\nfor batch in relight.Run(model=model, optimizer=optimizer).batches(loader):"),
    "Trainer": """
import transformers
options = dict(disable_tqdm=True, save_strategy="no", logging_strategy="no", dataloader_num_workers=workers)
transformers.Trainer(model, transformers.TrainingArguments("out", **options), train_dataset=Data()).train()
""",
    "Lightning": """
import lightning
class Module(lightning.LightningModule):
    def training_step(self, batch):
        return self.net(**batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
(module := Module()).net = model
lightning.Trainer(max_epochs=1, barebones=True).fit(module, loader)
""",
}


def relight(folder, *words, **variables):
    command, environment = [sys.executable, "-m", "relight", *map(str, words)], os.environ | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, start_new_session=True)


def resume_s(folder, batch):
    """Resumes a copy of the run that was stopped at that batch."""
    copy = tempfile.mkdtemp(dir=folder)
    shutil.copytree(Path(folder, str(batch)), copy, dirs_exist_ok=True)
    started, result = time.time(), relight(folder, "resume", copy, RESUME="1")
    assert f"resuming from step {batch} " in result.stderr, result.stderr
    return float(result.stdout.partition("stepped")[2]) - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int, default=10_000)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    args = parser.parse_args()
    print(f"| Script | Workers | At batch 10 | At batch {args.batch:,} / at batch 10 | Range |\n|---|---|---|---|---|")
    for kind, workers in ((kind, workers) for kind in args.kinds for workers in (0, 2)):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            Path(folder, "train.py").write_text(HEAD + KINDS[kind])
            for batch in (10, args.batch):
                relight(folder, "run", f"--dir={batch}", "train.py", batch, workers, args.batch)
            orders = ((10, args.batch)[:: 1 if number % 2 else -1] for number in range(args.rounds))
            rounds = [{batch: resume_s(folder, batch) for batch in order} for order in orders]
        ratios, early_s = (
            [each[args.batch] / each[10] for each in rounds],
            statistics.median(each[10] for each in rounds),
        )
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {kind} | {workers} | {early_s:.1f} s | {statistics.median(ratios):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
