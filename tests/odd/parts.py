"""The odd but healthy parts from which `compose` builds training scripts. Each is a piece of source.

A layer maps 8 features to 8. Whatever prints shows that relight has run the script's code more often than python.
"""

LAYERS = {
    "batch norm": "layer = nn.BatchNorm1d(8)",
    "dropout": "layer = nn.Dropout(0.2)",
    "parameters returns a list": """
        class Layer(nn.Linear):
            def parameters(self, recurse=True):
                print("parameters")
                return [self.weight]
        layer = Layer(8, 8)
    """,
    "attributes hide methods": """
        layer = nn.Linear(8, 8)
        layer.modules, layer.buffers, layer.children = [nn.ReLU()], {}, 3
    """,
    "state_dict prints": """
        class Layer(nn.Linear):
            def state_dict(self, *args, **kwargs):
                print("state_dict")
                return super().state_dict(*args, **kwargs)
        layer = Layer(8, 8)
    """,
    "state_dict drops the weight": """
        class Layer(nn.Linear):
            def _save_to_state_dict(self, destination, prefix, keep_vars):
                destination[prefix + "bias"] = self.bias.detach()
        layer = Layer(8, 8)
    """,
    "state_dict hook": """
        layer = nn.Linear(8, 8)
        layer.register_state_dict_pre_hook(lambda *_: print("state_dict hook"))
    """,
    "compares by value and is falsy": """
        class Layer(nn.Linear):
            __eq__ = lambda self, other: print("eq") or self is other
            __hash__ = lambda self: 7
            __len__ = lambda self: 0
        layer = Layer(8, 8)
    """,
    "unknown attributes print": """
        class Layer(nn.Linear):
            def __getattr__(self, name):
                if name not in ("weight", "bias") and not name.startswith("_"):
                    print("asked for", name)
                return super().__getattr__(name)
        layer = Layer(8, 8)
    """,
    "parametrized": "layer = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))",
    "lazy": """
        layer = nn.LazyLinear(8)
        layer(torch.ones(1, 8))
    """,
    "an unused lazy layer": """
        layer = nn.Linear(8, 8)
        layer.spare = nn.LazyBatchNorm1d(affine=False)
    """,
    "tied": """
        layer = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        layer[1].weight = layer[0].weight
    """,
    "scripted": "layer = torch.jit.script(nn.Linear(8, 8))",
    "traced": "layer = torch.jit.trace(nn.Linear(8, 8), torch.ones(1, 8))",
    "checkpointed": """
        class Layer(nn.Linear):
            def forward(self, x):
                return checkpoint(super().forward, x, use_reentrant=False)
        layer = Layer(8, 8)
    """,
    "frozen float8 and sparse": """
        layer = nn.Linear(8, 8)
        layer.small = nn.Parameter(torch.ones(4).to(torch.float8_e4m3fn), requires_grad=False)
        layer.graph = nn.Parameter(torch.eye(4).to_sparse(), requires_grad=False)
    """,
    "a buffer turns NaN": """
        layer = nn.Linear(8, 8)
        layer.register_buffer("best", torch.zeros(1))
        after_step.append(lambda layer=layer: layer.best.fill_(math.nan))
    """,
    "masked with -inf": """
        class Layer(nn.Linear):
            def forward(self, x):
                return super().forward(x) * self.logits.softmax(0)
        layer = Layer(8, 8)
        layer.logits = nn.Parameter(torch.zeros(8))
        after_step.append(lambda layer=layer: layer.logits.data[2].fill_(-math.inf))
    """,
    "a parameter that logs": """
        class Logged(nn.Parameter):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                calls.append(1)
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs or {})
        layer = nn.Linear(8, 8)
        layer.bias = Logged(layer.bias.data)
    """,
    "complex": """
        class Layer(nn.Module):
            def forward(self, x):
                return x * self.phase[0].abs().to(x.dtype)
        layer = Layer()
        layer.phase = nn.ParameterList([torch.randn(8, dtype=torch.complex128)])
    """,
    "a layer in a plain list": """
        class Layer(nn.Module):
            def forward(self, x):
                return self.hidden[0](x)
        layer = Layer()
        layer.hidden = [nn.Linear(8, 8)]
        loose += layer.hidden[0].parameters()
    """,
}

# Objects that are only there.
BYSTANDERS = {
    "dataclass": """
        @dataclasses.dataclass
        class Noise(nn.Module):
            std: float = 0.1
            def __post_init__(self):
                super().__init__()
                self.register_buffer("seen", torch.zeros(1))
                self.scale = nn.Parameter(torch.ones(1))
        noise = Noise()
    """,
    "half built": """
        class Unfinished(nn.Module):
            def __init__(self):
                pass
        unfinished, holder = Unfinished(), nn.Linear(1, 1)
        holder._modules["inner"] = Unfinished()
    """,
    "modules that hold each other": """
        one, other = nn.Linear(1, 1), nn.Linear(1, 1)
        one.other, other.one = other, one
    """,
    "meta": 'base = nn.Linear(8, 8, device="meta")',
    "a wrapper with a second model": 'task = nn.ModuleDict({"net": model, "average": nn.Linear(8, 8)})',
    "a proxy": """
        class Proxy:
            def __getattribute__(self, name):
                print("proxy", name)
                raise RuntimeError(name)
        proxy = [Proxy()]
    """,
    "an optimizer that never steps": """
        aside = nn.Parameter(torch.zeros(1))
        idle = torch.optim.SGD([aside])
        extra_losses.append(lambda: (aside * 0).sqrt().sum())
    """,
    "a soft prompt": """
        prompt = nn.Parameter(torch.randn(3))
        loose.append(prompt)
        extra_losses.append(lambda: prompt.square().sum())
    """,
    "plain tensors in a dict": """
        learned = {"temperature": torch.ones(()).requires_grad_(), "table": torch.randn(2, 2).T.requires_grad_()}
        loose += learned.values()
        extra_losses.append(lambda: sum(value.square().sum() for value in learned.values()))
    """,
}

# Each makes `optimizers`, and may replace `update`.
OPTIMIZERS = {
    "SGD": "optimizers = [torch.optim.SGD(weights, 0.01, momentum=0.9)]",
    "Adam": "optimizers = [torch.optim.Adam(weights, 0.01)]",
    "two": "optimizers = [torch.optim.SGD(weights[:1], 0.01), torch.optim.RMSprop(weights[1:], 0.001)]",
    "closure": """
        optimizers = [torch.optim.Adamax(weights, 0.01)]
        update = lambda backward: optimizers[0].step(backward)
    """,
    "takes the model": """
        class ByModel(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self, given):
                assert given is model
                for weight in self.param_groups[0]["params"]:
                    if weight.grad is not None:
                        weight -= self.param_groups[0]["lr"] * weight.grad
        optimizers = [ByModel(weights, {"lr": 0.01})]
        update = lambda backward: (backward(), optimizers[0].step(model))[0]
    """,
    "unhashable, and prints its state": """
        class Odd(torch.optim.SGD):
            __eq__ = lambda self, other: print("eq") or self is other
            def state_dict(self):
                print("optimizer's state")
                return super().state_dict()
        optimizers = [Odd(weights, 0.01)]
    """,
    "wraps another": """
        class Outer(torch.optim.Optimizer):
            def __init__(self, weights):
                super().__init__(weights, {"lr": 0.01})
                self.inner = torch.optim.Adam(self.param_groups)
            def step(self):
                self.inner.step()
        optimizers = [Outer(weights)]
    """,
    "a new one for every step": """
        optimizers = [torch.optim.SGD(weights, 0.01)]
        def update(backward):
            loss = backward()
            torch.optim.SGD(weights, 0.01).step()
            return loss
    """,
    "accumulates": """
        optimizers = [torch.optim.SGD(weights, 0.01)]
        update = lambda backward: (backward(), backward(keep=True), optimizers[0].step())[0]
    """,
}

HOOKS = {
    "step hooks": """
        optimizers[0].register_step_pre_hook(lambda *_: print("before"))
        optimizers[0].register_step_post_hook(lambda *_: print("after"))
    """,
    "gradient hook": "weights[0].register_hook(lambda gradient: gradient / 2)",
    "forward hook": 'model.register_forward_hook(lambda *_: print("forward"))',
    "scheduler": """
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: 0.9**step)
        after_step.append(scheduler.step)
    """,
    "a scheduler of its own": """
        class Decay:
            def __init__(self, optimizer):
                self.optimizer, self.steps = optimizer, 0
            def state_dict(self):
                print("scheduler's state")
            def load_state_dict(self, state):
                pass
        decay = Decay(optimizers[0])
    """,
    "evaluates": "after_step.append(lambda: print(torch.no_grad()(torch.take)(ids, ids[0, :2]).tolist()))",
    "pickles torch": "after_step.append(lambda: pickle.dumps([torch.save, torch.autograd.grad, sys.exit]))",
}

DTYPES = ("float32", "float32", "float64", "bfloat16")
DATA = {
    "list": "list(zip(ids.split(4), scales.split(4)))",
    "loader": "DataLoader(TensorDataset(ids, scales), 4)",
    "shuffled": "DataLoader(TensorDataset(ids, scales), 4, shuffle=True)",
}

# Where the training runs. `fit` builds and trains, and returns its variables.
PLACES = {
    "top": "kept = fit(0); fault()",
    "inside": "fit(0, fault)",
    "returned": "fit(0); model = nn.Linear(8, 8); fault()",
    "model returned": 'net, loose = operator.itemgetter("model", "loose")(fit(0)); model = nn.Linear(8, 8); fault()',
    "thread": "kept = list(ThreadPoolExecutor().map(fit, [0])); fault()",
    "threads": "kept = list(ThreadPoolExecutor(3).map(fit, range(3))); fault()",
}

ENDINGS = {"end": "pass", "exit": "sys.exit()", "_exit": "sys.stdout.flush(); os._exit(0)"}

FAULTS = {
    "exception": "raise KeyError",
    "exit 3": "sys.exit(3)",
    "bad index": "torch.ones(2)[torch.tensor([5])]",
    "SIGKILL": "os.kill(os.getpid(), signal.SIGKILL)",
    "Ctrl-C": "signal.raise_signal(signal.SIGINT)",
    "caught Ctrl-C": """
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    """,
    "handled SIGTERM": """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        signal.raise_signal(signal.SIGTERM)
    """,
}
