from loratwin.core.profile import load_profile
from loratwin.paper.learn.model import load_model
from loratwin.paper.pipeline.job import logged
from loratwin.paper.report.trees import draw_tree, write_rules

with logged(snakemake.log[0]):
    model, profile = load_model(snakemake.input.tree), load_profile(snakemake.input.profile)
    draw_tree(model, profile, snakemake.output.pdf)
    write_rules(model, profile, snakemake.output.words)
