"""Ways in which a process stalls or is ended, and the row for every other error."""

from relight.incidents.advice import Advice, Need
from relight.incidents.causes.schema import Cause, likely, sure, weak

ROWS = (
    Cause(
        name="hang",
        title="hang",
        patterns=(
            sure("the launch timed out and was terminated", "DataLoader timed out after"),
            likely("blocked for more than # seconds", note="The kernel saw a process stuck, often on a file system."),
            likely("The file lock ...could not be acquired", note="Another process holds that lock, or has left it."),
        ),
        advice=(
            Advice.when(
                Need.NO_RELIGHT,
                "`relight run --hang-timeout SECONDS SCRIPT` shows the line that it is on when it stalls.",
            ),
        ),
        secondary=True,
        retryable=True,
    ),
    Cause(
        name="time-limit",
        title="time limit reached",
        patterns=(
            sure(
                "DUE TO TIME LIMIT",
                "has exceeded its time limit and its allocation has been revoked",
                "PBS: job killed: walltime",
                "TERM_RUNLIMIT",
                "exceeded {|hard} wallclock {limit|time}",
                "exceeded resource walltime",
                "CPU time limit exceeded",
                "Job was active longer than specified deadline",
                "{has exceeded|exceeded} the maximum execution time",
                "MaxRuntimeExceeded",
                "Job not requeued because: timed-out",
                "this job is timed-out",
                in_warnings=True,
            ),
            sure("TIMEOUT", line=r"State[:=] ?TIMEOUT\b|\sTIMEOUT\s+\d+:\d+\s|\|TIMEOUT\|"),
        ),
        advice=(
            "Ask for more time (Slurm: --time), or resume from the last checkpoint in a new job.",
            Advice.when(
                Need.NO_RELIGHT,
                "A script that uses relight.Run goes on from its last snapshot: relight run --dir DIR SCRIPT.",
            ),
        ),
        secondary=True,
    ),
    Cause(
        name="killed",
        title="killed",
        patterns=(
            sure(
                "DUE TO {PREEMPTION|JOB REQUEUE}",
                "{JOB|STEP} # ON ...CANCELLED AT",
                "{JOB|STEP} # CANCELLED AT",
                "TERM_{OWNER|ADMIN|PREEMPT}: job killed",
                note="The scheduler ended the job: it was cancelled, requeued or preempted.",
            ),
            sure(
                "Segmentation fault",
                "{Signal 11 (SIGSEGV)|with signal SIGSEGV|Signals.SIGSEGV}",
                "Windows fatal exception: access violation",
                "{SIGSEGV|SIGFPE|SIGILL} received at time",
                "{exit status|exit code|exitcode} {32212#|107374#}",  # Windows's 0xC0000005 and its like
                "{Illegal instruction|Floating point exception} (core dumped)",
                note="Native code crashed, for a reason unknown. PYTHONFAULTHANDLER=1 prints the Python line.",
            ),
            sure(
                "{exitcode|exit code|return code} {11|139}",
                line=r"(exit|return) ?code\W{1,9}(-11|(?<!-)139)\b",
                note="Native code crashed with SIGSEGV.",
            ),
            sure("KeyboardInterrupt", line=r"^\W*(\[.*\]:? )?KeyboardInterrupt\W*$", note="Ctrl-C, or SIGINT."),
            likely(
                "Received {#|Signals.SIG*} death signal",
                "SignalException: Process # got signal",
                in_warnings=True,
                note="The launcher itself got a signal.",
            ),
            likely(
                "{death signal|got signal|closing signal}",
                line=r"Received (?:1|Signals.SIGHUP) death|got signal: 1\b|closing signal SIGHUP",
                in_warnings=True,
                advice="SIGHUP means that the terminal closed, and nohup does not protect torchrun from it: start the "
                "run in tmux or screen, or with setsid.",
            ),
            weak(
                "{Aborted (core dumped)|Fatal Python error: Aborted|terminate called without an active exception}",
                "{Signal # (SIG|terminated with signal SIG|died with <Signals.SIG}",
                "{terminated|is killed} by signal",
                "Received SIGTERM",
                note="A signal ended the process, and the log does not say why.",
            ),
            weak(
                "The actor died unexpectedly before finishing this task",
                "Worker unexpectedly exits with a connection error code 2",
                note="A Ray worker died. Most often host memory ran out; its own log in /tmp/ray may say more.",
            ),
            weak("Terminated", line=r"(?m)(^|[\]\\|/-]|\d:? )Terminated\s*$", note="Something sent it SIGTERM."),
            weak(
                "{exitcode|exit code|return code} {4|6|8|15|134|143}",
                "{Abort trap: 6|Illegal instruction|SIGABRT received at time}",
                line=r"code\W{1,9}(-[468]|-15|134|143)\b|Abort trap|Illegal instruction|SIGABRT",
                note="A signal ended the process, and the log does not say why.",
            ),
            weak(
                "{free()|munmap_chunk()|realloc()|malloc()}: {invalid|corrupted|double free|unaligned}",
                "{double free or corruption|corrupted double-linked list|corrupted size vs. prev_size|stack smashing}",
                note="Native code damaged the heap. PYTHONFAULTHANDLER=1 prints the Python line.",
            ),
            weak(
                "{The Kernel crashed while executing code|The kernel appears to have died|DeadKernelError}",
                note="The notebook's kernel died. Most often host memory ran out.",
            ),
            weak("program aborting due to {control-C|window-CLOSE} event"),
        ),
        advice=("See what ended it, and when, in `dmesg -T` or the scheduler's record (`sacct -j JOB`).",),
        follows=("time-limit", "hardware-fault"),
        secondary=True,
        retryable=True,
    ),
    Cause(
        name="exception",
        title="uncaught exception",
        patterns=(
            weak(
                "{CUBLAS|CUDNN|CUSOLVER|CUSPARSE|HIPBLAS}_STATUS_{EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED}",
                "{CUDNN_STATUS_MAPPING_ERROR|miopenStatusUnknownError|miopenStatusInternalError}",
                "{cublas runtime error|CUDA error: unknown error}",
                "was unable to find an engine to execute",
                note="A GPU library often fails like this after an assert or when memory is short. "
                "Run again with CUDA_LAUNCH_BLOCKING=1, and keep all of standard error.",
            ),
            weak(
                "{NCCL error|NCCL communicator was aborted|DistBackendError|DistNetworkError}",
                "nccl{System|Internal|UnhandledCuda}Error",
                note="NCCL passes on errors from elsewhere. Run again with NCCL_DEBUG=WARN to see the first one.",
            ),
            weak(
                "DataLoader worker (pid*) exited unexpectedly",
                "Pin memory thread exited unexpectedly",
                note="A DataLoader worker died. Run again with num_workers=0 to see its error.",
            ),
            weak(
                "background workers are no longer alive",
                "{Engine core initialization failed|EngineCore encountered an issue|WorkerProc initialization failed}",
                note="A worker failed. Its own error, if it printed one, is earlier in the output.",
            ),
            weak("{BrokenPipeError|ConnectionResetError}", note="The other end of a pipe or connection had gone."),
        ),
        advice=("Start from the error's message, and from the innermost line of your own code in its traceback.",),
    ),
)
