"""Reading a set-up from text that someone pasted: nvidia-smi, collect_env, warnings of torch, lists of packages."""
