"""What-if changes to vLLM, one to a file. `catalogue.py` lists them."""
