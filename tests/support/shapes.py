"""Training scripts without any code for resuming, in the shapes of public ones.

Each calls `tick()` once in every step, which kills it when KILL_AT has been reached, and logs to the file `log`.
"""

HEAD = """
import collections, hashlib, itertools, os, random, signal, sys
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

def tick(ticks=itertools.count(1), before=lambda: None):
    if str(next(ticks)) == os.environ.get("KILL_AT"):
        before()
        os.kill(os.getpid(), getattr(signal, os.environ.get("SIGNAL", "SIGKILL")))

def log(*values):
    with open("log", "a") as file:
        print(*values, file=file)

def show(*things):
    states = [thing.state_dict() if isinstance(thing, nn.Module) else thing for thing in things]
    torch.set_printoptions(precision=9)
    print(hashlib.sha1(repr(states).encode()).hexdigest(), [each for each in things if type(each) in (int, float)])

def net(width=4):
    return nn.Sequential(nn.Linear(width, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))

class Augmented(Dataset):
    def __init__(self):
        self.x, self.y = torch.randn(24, 4), torch.randint(3, (24,))
    def __len__(self):
        return 24
    def __getitem__(self, index):
        return self.x[index] + torch.rand(4) + random.random(), self.y[index]

torch.manual_seed(0); random.seed(0); np.random.seed(0)
torch.multiprocessing.set_start_method("fork", force=True)
"""

SHAPES = {
    # while True, no loader, a batch fetched ahead, accumulation, a rate computed from a counter
    "nanoGPT": """
learning_rate, max_iters = 0.1, 17
iter_num, best = 0, 1e9
model = net()
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(100, 4)
def get_batch():
    rows = torch.randint(100, (4,))
    return data[rows], rows % 3
X, Y = get_batch()
while True:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate / (1 + iter_num)
    if iter_num % 5 == 0:
        model.eval()
        with torch.no_grad():
            x, y = get_batch()
            val = F.cross_entropy(model(x), y)
        model.train()
        log("eval", iter_num)
        if val < best:
            best = val
            checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    tick()
    for micro in range(2):
        loss = F.cross_entropy(model(X), Y)
        X, Y = get_batch()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    iter_num += 1
    if iter_num > max_iters:
        break
show(model, best, iter_num)
""",
    # the batch loop in a function, enumerate, a scheduler for each epoch
    "mnist": """
def train(model, loader, optimizer, epoch):
    model.train()
    for index, (x, y) in enumerate(loader):
        tick()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

def main():
    loader, tests = DataLoader(Augmented(), 4, shuffle=True), DataLoader(Augmented(), 12)
    model, history = net(), []
    optimizer = torch.optim.Adadelta(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    for epoch in range(1, 4):
        train(model, loader, optimizer, epoch)
        model.eval()
        with torch.no_grad():
            history.append(sum(F.cross_entropy(model(x), y).item() for x, y in tests))
        log("eval", epoch)
        scheduler.step()
    show(model, history)
main()
""",
    # methods, meters, an average of the weights, tqdm over a loader with workers and no counter
    "trainer": """
from tqdm import tqdm
class Meter:
    __slots__ = ("count", "sum")
    def __init__(self):
        self.sum, self.count = 0, 0
    def update(self, value):
        self.sum, self.count = self.sum + value, self.count + 1

class Trainer:
    def __init__(self):
        self.net, self.updates, self.stats = net(), 0, collections.defaultdict(list)
        self.average = {name: each.detach().clone() for name, each in self.net.named_parameters()}
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.loader = DataLoader(Augmented(), 4, True, num_workers=1, generator=torch.Generator().manual_seed(1))
        self.mixing = np.random.default_rng(0)
    def fit(self):
        for epoch in range(3):
            self.stats["loss"].append(self.epoch())
            log("eval", epoch)
    def epoch(self):
        meter = Meter()
        for x, y in tqdm(self.loader, disable=True):
            tick()
            x = x * self.mixing.random()
            loss = F.cross_entropy(self.net(x), y)
            loss.backward()
            self.optimizer.step(); self.optimizer.zero_grad()
            for name, each in self.net.named_parameters():
                self.average[name].lerp_(each.detach(), 0.1)
            meter.update(loss.item())
            self.updates += 1
        return meter.sum / meter.count

trainer = Trainer()
trainer.fit()
show(trainer.net, trainer.average, dict(trainer.stats), trainer.updates)
""",
    # updates by hand, a state carried from batch to batch, a global rate that is annealed
    "word_language_model": """
model, data, lr = nn.GRU(2, 2), torch.randn(30, 1, 2), 0.5
def train():
    hidden, total = torch.zeros(1, 1, 2), 0.0
    for batch, start in enumerate(range(0, 30, 5)):
        tick()
        model.zero_grad()
        output, hidden = model(F.dropout(data[start : start + 5], 0.1), hidden.detach())
        loss = output.square().mean()
        loss.backward()
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-lr)
        total += loss.item()
    return total
totals = []
try:
    for epoch in range(3):
        totals.append(train())
        log("eval", epoch)
        lr /= 4
except KeyboardInterrupt:
    pass
show(model, totals, lr)
""",
    # two models of one shape, two optimizers, two loaders side by side
    "gan": """
first, second = net(), net()
optimizers = [torch.optim.Adam(each.parameters()) for each in (first, second)]
loaders = [DataLoader(Augmented(), size, shuffle=True) for size in (4, 3)]
epoch = 0
while epoch < 3:
    epoch += 1
    for (x, y), (other, _) in zip(*loaders):
        tick()
        (F.cross_entropy(second(x), y) * first(other).square().mean()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    log("eval", epoch)
show(first, second)
""",
    # a loop over steps that takes its batches from an endless generator
    "endless": """
def update(parts):
    for part in parts:
        part.step()
def cycle(loader):
    while True:
        yield from loader
model, batches = net(), cycle(DataLoader(Augmented(), 5, shuffle=True))
optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
for step in range(18):
    tick()
    x, y = next(batches)
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    update([optimizer, warmup])
    if step % 6 == 5:
        log("eval", step)
show(model)
""",
    # persistent workers that augment, for training and for validation, behind a wrapper that fetches ahead
    "timm": """
class Prefetcher:
    def __init__(self, loader):
        self.loader = loader
    def __iter__(self):
        held = None
        for x, y in self.loader:
            if held:
                yield held
            held = x.float(), y
        yield held

options = dict(num_workers=2, persistent_workers=True, worker_init_fn=np.random.seed)
loader = Prefetcher(DataLoader(Augmented(), 4, True, **options))
tests = DataLoader(TensorDataset(torch.ones(2)), **options)
model = net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(3):
    for index, (x, y) in enumerate(loader):
        tick()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    log("eval", epoch, len(list(tests)))
show(model)
""",
    # one step for each pass over the loader
    "full batch": """
model, loader = net(), DataLoader(Augmented(), 12, shuffle=True)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(18):
    tick()
    optimizer.zero_grad()
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
    optimizer.step()
log("done")
show(model)
""",
    # a new model for each fold, one function for all, and batches cut from a permutation
    "folds": """
x, y = torch.randn(12, 4), torch.randint(3, (12,))
def fit(rate):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for epoch in range(2):
        order = torch.randperm(12)
        for rows in order.split(4):
            tick()
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model(x).sum().item()
scores = {}
for name, rate in {"slow": 0.01, "usual": 0.1, "fast": 0.5}.items():
    scores[name] = fit(rate)
    log("eval", name)
show(scores)
""",
}
STEPS = 18
