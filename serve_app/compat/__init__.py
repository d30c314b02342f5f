"""Standing in for a RunPod worker or a Hugging Face Space, web search included."""
