"""The paper's side: the sweep, the models, the figures, the studies and their pipeline."""
