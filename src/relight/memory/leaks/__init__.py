"""Finding memory that grows with each step, and the variable that holds it."""
