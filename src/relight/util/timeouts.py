"""The waits that several processes of a run share, in seconds."""

# For a checkpoint writer whose trainer has died. It may have many gigabytes to write.
WRITER_WAIT_OF_SUPERVISOR_S = 3600.0
WRITER_WAIT_OF_NEW_RUN_S = 600.0  # Then the folder is refused, with a message.
WRITER_WAIT_OF_CANCEL_S = 60.0  # A user waits for these three, and is told what is on disk by then.
WRITER_WAIT_OF_NOTEBOOK_S = 10.0
WRITER_WAIT_OF_REPORT_S = 2.0

SILENCE_LIMIT_S = 90.0  # A machine whose heartbeat is older than this has gone down.
