import pandas as pd

from loratwin.pipeline.job import logged
from loratwin.profile import load_profile
from loratwin.report.trees import draw_tree_sizes

with logged(snakemake.log[0]):
    sizes = pd.read_csv(snakemake.input.tree_sizes)
    forest = pd.read_csv(snakemake.input.cross_validation, index_col="model").loc["forest"]
    draw_tree_sizes(sizes, forest, load_profile(snakemake.input.profile), snakemake.output.pdf)
