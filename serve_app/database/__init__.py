"""What an ingress stores: usage, responses, files and batches."""
