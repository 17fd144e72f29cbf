"""What the campaign trains, and the seeded series of faults that each run suffers."""

import random
from dataclasses import dataclass, field

BAD_DATA = {"bad_index": "index-out-of-range", "nan": "non-finite"}  # with their causes
IN_SCRIPT = (*BAD_DATA, "divergence")
# Each of the others is a method of `Episode`.
BESIDE_THE_RUN = ("kill_writer", "clean_live")
RESTARTING = ("kill", "kill_in_snapshot", "kill_worker", "out_of_memory", "full_disk")
STOPPING = ("sigterm", "kill_supervisor", "kill_all")
# These need no start of their own, which is what takes the time. They follow another fault.
WHILE_STOPPED = ("damage", "kill_clean")
IN_RESUME = ("kill_in_resume", "stop_in_resume")
KINDS = (*IN_SCRIPT, *BESIDE_THE_RUN, *RESTARTING, *STOPPING, *WHILE_STOPPED, *IN_RESUME)

STEPS_TO_ROLL_BACK = 6
STEPS_OF_GRACE = 8  # A script that a fault is slow to reach takes about a minute for these.


@dataclass(frozen=True)
class Setup:
    """A way to train. `launcher` is the user's own, in front of the script; without one, ranks come from --nproc."""

    script: str  # "Run" or "unmodified"
    layout: str = "alone"  # or "DDP", "FSDP2", "ZeRO1", "ZeRO2", "ZeRO3"
    launcher: str = ""  # or "torchrun", "bash"
    model: str = ""  # or "frozen", "compiled"

    def __str__(self):
        return "-".join(filter(None, [self.layout, self.launcher, self.model, self.script]))

    @property
    def ranks(self):
        return 1 if self.layout == "alone" else 2

    @property
    def is_zero(self):
        return self.layout.startswith("ZeRO")

    @property
    def kinds(self):
        """The undisturbed run repeats each rollback by hand, which it cannot do for DeepSpeed's shards."""
        return [kind for kind in KINDS if not (self.is_zero and kind == "divergence")]


@dataclass
class Fault:
    step: int
    kind: str
    rank: int
    then: list[str] = field(default_factory=list)  # the kinds that follow, before the script takes another step


_CHEAP = [Setup(script, model=model) for model in ("", "frozen") for script in ("Run", "unmodified")]
# A start of these takes 3 to 10 times as long. Under a launcher no fork server can spare it the import of torch.
_COSTLY = [
    Setup("unmodified", "DDP", "torchrun"),
    Setup("Run", "FSDP2"),
    Setup("unmodified", launcher="bash"),
    Setup("Run", model="compiled"),
    Setup("unmodified", "ZeRO2"),
    Setup("unmodified", "DDP", model="frozen"),
    Setup("Run", "ZeRO3"),
    Setup("Run", "FSDP2", "torchrun"),
    Setup("Run", "DDP"),
    Setup("unmodified", model="compiled"),
    Setup("Run", launcher="bash", model="frozen"),
    Setup("unmodified", "FSDP2", model="frozen"),
    Setup("unmodified", "ZeRO1"),
]
SETUPS = [*_CHEAP, *_COSTLY]


def episodes(faults, first_seed, only=None):
    """Return the seeds, set-ups and rounds of enough episodes for that many faults. A round has each kind once.

    Two episodes in five are of a costly set-up, and half as long. A seed always means the same episode.
    """
    found = []
    while faults > 0:
        turn, place = divmod(seed := first_seed + len(found), 5)
        among, each_turn = (_COSTLY, 2) if place % 2 else (_CHEAP, 3)
        setup = only or among[(turn * each_turn + place // 2) % len(among)]
        found.append((seed, setup, rounds := 2 if setup in _CHEAP else 1))
        faults -= rounds * len(setup.kinds)
    return found


def plan_of(seeded: random.Random, kinds, ranks):
    """Return the faults in the order of their steps."""
    plan, step = [], 2
    leading = [kind for kind in kinds if kind not in (*WHILE_STOPPED, *IN_RESUME)]
    for kind in seeded.sample(leading, len(leading)):
        step += {"divergence": STEPS_OF_GRACE + 4, "bad_index": 1, "nan": 1}.get(kind) or seeded.randrange(5, 9)
        plan.append(Fault(step, kind, seeded.randrange(ranks)))
        step += {"divergence": STEPS_TO_ROLL_BACK, "kill_writer": 8}.get(kind, 0)
    for kind in (each for each in (*WHILE_STOPPED, *IN_RESUME) for _ in range(kinds.count(each))):
        leaders = STOPPING if kind in WHILE_STOPPED else (*STOPPING, *RESTARTING)
        seeded.choice([each for each in plan if each.kind in leaders and kind not in each.then]).then.append(kind)
    return plan
