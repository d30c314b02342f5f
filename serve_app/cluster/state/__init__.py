"""What runs on the cluster, as Serve and Drover's own processes report it."""
