"""`--notify`: telling someone who is not watching what has happened to a run."""
