"""Causes in how the ranks of a distributed run work together."""

from relight.incidents.advice import Advice, Need
from relight.incidents.causes.schema import Cause, likely, sure, weak

_STARTING = "init_process_group|rendezvous.py|_create_c10d_store|_create_tcp_store|next_rendezvous|connectFullMesh"
_COMMUNICATING = "gloo|nccl|c10d|torch/distributed|TCPStore"
_START_SERVER = "Start the vLLM server first, at that host and port, and see in its output that it stays up."
_DISCONNECTED = "{Connection reset by peer|Broken pipe|forcibly closed by the remote host}"

ROWS = (
    Cause(
        name="ddp-unused-parameters",
        title="parameters unused under DDP",
        patterns=(
            sure(
                "It looks like your LightningModule has parameters that were not used",
                "Expected to have finished reduction in the prior iteration",
                "gradient which is undefined, but still allreduced by DDP reducer",
                "has parameters that were not used in producing",
                "{Parameters|Parameter indices} which did not receive grad",
            ),
            likely(
                "Expected to mark a variable ready only once",
                "has been marked as ready twice",
                note="DDP got a gradient twice, as when find_unused_parameters meets reentrant checkpointing.",
                advice="Checkpoint with use_reentrant=False, or set find_unused_parameters=False or static_graph=True.",
            ),
            likely("Your training graph has changed in this iteration", advice="Set static_graph=False."),
        ),
        advice=(
            "Freeze the parameters that the loss does not use, or pass find_unused_parameters=True.",
            Advice.when(Need.NO_RELIGHT, "TORCH_DISTRIBUTED_DEBUG=DETAIL prints their names."),
        ),
    ),
    Cause(
        name="collective-mismatch",
        title="ranks in different collectives",
        patterns=(
            sure(
                "Detected mismatch between collectives",
                "Collectives differ in the following aspects",
                "Mismatched collective detected",
                "but Rank # is running collective",
                "op.{preamble.length|nread} {<=|==} op.{nbytes|preamble}",
                "Received data size doesn't match expected size",
                "DDP expects same model across all ranks",
                "appears not to match {sizes|strides} of the same param in process",
                "NET/{IB|Socket} : ...{collective mismatch|message truncated : receiving}",
                "Forward order differs across ranks",
                "Detected a disagreement on list {length|contents} between rank",
            ),
            likely(
                "Message truncated : received # bytes instead of",
                "disagreement between rank# and rank",
                "All shapes across devices must be valid",
                overrules=True,
            ),
            likely(
                "{Tried to allocate more than 1EB|Storage size calculation overflowed}",
                "{UnpicklingError:|EOFError: Ran out of input}",
                near="in _tensor_to_object|in all_gather_object|in broadcast_object_list|in gather_object",
                overrules=True,
                note="A rank took the data of another collective for a pickled object, or for its size.",
            ),
        ),
        advice=(
            "Every rank must call the same collectives, in the same order and with the same shapes: look for one "
            "under `if rank == 0`, a skipped batch, a loop over keys that depend on the data, or ranks with different "
            "numbers of batches.",
            "TORCH_DISTRIBUTED_DEBUG=DETAIL stops at the first call that differs.",
        ),
        secondary=True,
        bystander=True,
        retryable=True,
    ),
    Cause(
        name="rendezvous-failed",
        title="ranks could not connect",
        patterns=(
            sure(
                "server socket has failed to listen",
                "EADDRINUSE",
                "RuntimeError: Address already in use",
                "client socket has {timed out after|failed to connect to any}",
                "RuntimeError: connect() timed out",
                "Timed out initializing process group",
                "Timed out after # seconds waiting for clients",
                "Rendezvous{Timeout|Connection|Closed|State}Error",
                "The connection to the C10d store has failed",
                "Error initializing torch.distributed using * rendezvous",
                "environment variable {MASTER_ADDR|MASTER_PORT|RANK|WORLD_SIZE} expected, but not set",
                "No rendezvous handler for",
                "Gloo connectFullMesh failed",
                "gloo/transport/*: {connect|bind} ...{Connection refused|Connection timed out|No route|already in use}",
                "gloo/transport/...SO_ERROR: Connection refused",
                "gloo/transport/tcp/device.cc",
                "Unable to find {address|interface} for",
                "{makeDeviceForHostname|makeDeviceForInterface}(): unsupported gloo device",
                "use_libuv was requested but PyTorch was buil",
                "{Bootstrap : no socket|NET/Socket : no} interface found",
                "Bootstrap Root : {mismatch in|rank # of # ranks has already}",
                unless="gradio|uvicorn|node:events|node:net",
            ),
            sure(
                "Error*{Address already in use|Connection refused|Socket Timeout|Connection timed out|Wait timeout}",
                "Error*{Name or service not known|No route to host|Network is unreachable|Stop_waiting response}",
                "Error*" + _DISCONNECTED,
                "{Connect timeout|timed out connecting|wait timeout after}",
                near=_STARTING,
            ),
            likely(
                "{socketStartConnect|socketPollConnect|Net :} *Connect to * {failed|returned}",
                "connect to * returned *, exceeded error retry count",
                "Proxy Call to rank # failed (Connect)",
                note="NCCL cannot reach a rank. It may have chosen the wrong interface, or that rank may have died.",
            ),
            likely("The vLLM server can't be reached at", advice=_START_SERVER),
            likely("Connection refused", near="vllm_client", raised=True, advice=_START_SERVER),
            likely("errno: 98 - Address already in use", unless="gradio|uvicorn"),
            weak("server socket has failed to bind", unless="ignoring the error", in_warnings=True),
            likely(
                "An error occurred in MPI_Init",
                "It looks like {MPI|orte|opal}_init failed for some reason",
                "ORTE was unable to reliably start one or more daemons",
                advice="MPI did not start. DeepSpeed needs none when it is started with torchrun or deepspeed.",
            ),
            likely(
                "Tried to launch distributed communication on port",
                "{Could not find any running Ray instance|Failed to connect to GCS|Unable to connect to GCS}",
                "{The current node timed out during startup|Failed to register worker * to Raylet}",
                "failed to get register_center_actor",
            ),
            weak("{ssh: connect to host|ssh: Could not resolve hostname|Host key verification failed}"),
            likely("ZMQError: Address already in use"),
        ),
        advice=(
            "Give every rank the same reachable MASTER_ADDR, a free MASTER_PORT and the same world size, and check "
            "that all of them started. On one machine, `torchrun --standalone` picks a free port.",
            "With several network interfaces, name one in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.",
        ),
        secondary=True,
        bystander=True,
        retryable=True,
    ),
    Cause(
        name="collective-timeout",
        title="a collective timed out",
        patterns=(
            sure(
                "collective operation timeout",
                "ran for # milliseconds before timing out",
                "Timed out waiting #ms for {send|recv} operation",
                "Application timeout caused pair closure",
                "{failed to pass|timed out in} monitoredBarrier",
                "{Timeout|Work timed out} at NCCL work",
                "NCCL {operations have|communicator was} timed out",
                "watchdog got stuck for # seconds",
                "Heartbeat monitor timed out",
                "due to a collective timeout",
            ),
            likely(
                "via c10d key-value store by key ...{Socket Timeout|wait timeout}",
                "RuntimeError: {Socket Timeout|Operation timed out}",
                note="A rank waited for another that never came to their first collective.",
            ),
            weak("Some NCCL operations have failed or timed out", "detected by watchdog at work"),
        ),
        advice=(
            "The ranks that report a timeout were waiting: read the output of the one that is silent.",
            "Look for work that one rank does alone (evaluation, saving), or for uneven numbers of batches. If that "
            "work is merely slow, pass a longer timeout= to init_process_group.",
            Advice.when(
                Need.NO_RELIGHT, "`relight run --nproc N SCRIPT` shows where each rank stands when the run stalls."
            ),
        ),
        follows=("collective-mismatch",),
        secondary=True,
        bystander=True,
        retryable=True,
        from_peer=True,
    ),
    Cause(
        name="peer-died",
        title="another rank died",
        patterns=(
            sure(
                "Connection closed by {|remote} peer",
                "Socket unexpectedly closed",
                "remote process exited or there was a network error",
                "ncclRemoteError",
                "reached monitoredBarrier, but received errors while waiting",
                "{Call to recv|Call to send|Read error|writev} ..." + _DISCONNECTED,
            ),
            sure(
                _DISCONNECTED, near=_COMMUNICATING, unless="wandb|urllib|requests|BrokenPipeError|ConnectionResetError"
            ),
            likely(
                "{recvValue|sendBytes} failed on SocketImpl",
                "failed to recv, got 0 bytes",
                "TCPStore server has shut down too early",
                in_warnings=True,
                note="The store that rank 0 or its launcher serves has gone away.",
            ),
            likely(
                "Got completion {from peer|with error}",
                note="A rank on another machine stopped answering: it died, or the network between them failed.",
            ),
        ),
        advice=(
            "This rank only lost its connection. Explain the output of the rank that ended first, on each machine.",
            "If that rank printed nothing, it was killed: look at `dmesg -T` there, or at `sacct`.",
        ),
        follows=(
            "interconnect-failed",
            "host-out-of-memory",
            "shared-memory-full",
            "disk-full",
            "time-limit",
            "killed",
        ),
        secondary=True,
        bystander=True,
        retryable=True,
        from_peer=True,
    ),
)
