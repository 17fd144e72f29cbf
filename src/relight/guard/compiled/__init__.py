"""The guard inside the graphs that `torch.compile` makes with Inductor."""
