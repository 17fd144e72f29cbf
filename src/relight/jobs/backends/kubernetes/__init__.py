"""The back end for Kubernetes: an Indexed Job and a headless Service, through the user's kubectl."""
