"""`relight.summary`: predicting the memory of a step."""
