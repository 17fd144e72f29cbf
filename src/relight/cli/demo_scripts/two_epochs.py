"""Knows nothing of relight either. With --die, the process is killed once, in the middle of its second epoch."""

import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
from captions import Captioner, caption_loader, loss_of

if __name__ == "__main__":
    torch.manual_seed(0)
    model = Captioner()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    step = 0
    for _epoch in range(2):
        for words in caption_loader(shuffle=True):
            if step == 222 and "--die" in sys.argv and not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            loss_of(model, words[:, :56]).backward()
            optimizer.step()
            step += 1
    weights = repr([tensor.tolist() for tensor in model.parameters()]).encode()
    print(f"finished after {step} steps; the weights' SHA-256 starts with {hashlib.sha256(weights).hexdigest()[:16]}")
