"""One model divided between nodes, over llama.cpp's RPC protocol."""
