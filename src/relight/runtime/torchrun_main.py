"""Running torchrun for one attempt on one node, with a store of its own, and with signals passed on to the ranks.

torchrun's own restarts keep one store, in which the new ranks find the addresses of the dead. And it answers a signal
by ending the ranks within 30 s, saved or not.
"""

import _thread
import contextlib
import ipaddress
import json
import os
import signal
import socket
import sys

import psutil

from relight.record.config import RunConfig
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.supervisor.rank_agent import LAUNCH_VARIABLE
from relight.util.descriptors import mark_as_followed
from relight.util.entrypoints import EntryPoint
from relight.util.signals import PASSED_ON, exit_by_signal

_EXIT_WAIT_S = 15.0


def main() -> None:
    mark_as_followed()
    ranks, nodes, node, master, port, *arguments = sys.argv[1:]
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)  # Before torch starts any thread.
    _thread.start_new_thread(_pass_signals_on, ())
    os.environ[LAUNCH_VARIABLE] = json.dumps([os.getpid(), arguments])
    if int(ranks) > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun's default, without its banner
    address = socket.gethostbyname(master)
    # A host's own name may stand for a loopback address, which other hosts would not be able to reach.
    on_loopback = ipaddress.ip_address(address).is_loopback and master in (address, "localhost")
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if on_loopback and sys.platform == "linux" else ():
        os.environ.setdefault(variable, "lo")

    import torch.distributed.run

    folder = RunFolder.at(RunConfig.from_arguments(arguments, "").folder)
    if node == "0":
        # Left to itself, the store listens on every interface. torchrun's shares this one's server while it lives.
        listener = socket.create_server((address if on_loopback else "", 0), backlog=socket.SOMAXCONN)
        port = str(listener.getsockname()[1])
        _store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            master,
            int(port),
            is_master=True,
            multi_tenant=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        EventWriter(folder).listening(int(port))
    options = {"nproc-per-node": ranks, "nnodes": nodes, "node-rank": node, "master-addr": master, "master-port": port}
    if on_loopback:
        options["local-addr"] = master
    options["log-dir"] = os.devnull  # Or it leaves a temporary folder behind.
    words = [f"--{name}={value}" for name, value in options.items()]
    torch.distributed.run.main([*words, "--no-python", *EntryPoint.RANK_AGENT.command()])


def _pass_signals_on() -> None:
    number = 0
    while True:
        is_new = True
        if number != signal.SIGTERM:
            number = signal.sigwait(PASSED_ON)
        elif received := signal.sigtimedwait(PASSED_ON, _EXIT_WAIT_S):
            number = received.si_signo
        else:  # Once its ranks have ended, torchrun would wait five minutes for a node that is gone.
            is_new = False
        children = psutil.Process().children()
        if not children:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            exit_by_signal(number)
        for child in children if is_new else ():
            with contextlib.suppress(psutil.Error):
                child.send_signal(number)
