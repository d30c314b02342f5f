"""Starting a private cluster, and deploying a config to any cluster."""
