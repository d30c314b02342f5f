"""RunPod's jobs, through /runsync and through RunPod's SDK."""
