from loratwin.learn import load_model
from loratwin.pipeline.job import logged
from loratwin.profile import load_profile
from loratwin.report.trees import draw_tree, write_rules

with logged(snakemake.log[0]):
    model, profile = load_model(snakemake.input.tree), load_profile(snakemake.input.profile)
    draw_tree(model, profile, snakemake.output.pdf)
    write_rules(model, profile, snakemake.output.words)
