"""Finding the root cause in a log. The entry points are `explain.explain_text` and `explain.explain_stream`."""
