from loratwin.core.profile import load_profile
from loratwin.core.storage.stored_tables import read_stored_table
from loratwin.paper.learn.model import load_model
from loratwin.paper.pipeline.intermediates import read_cross_validation
from loratwin.paper.pipeline.job import logged
from loratwin.paper.report.trees import draw_tree, draw_tree_sizes, write_rules

with logged(snakemake.log[0]):
    model, profile = load_model(snakemake.input.tree), load_profile(snakemake.input.profile)
    draw_tree(model, profile, snakemake.output.pdf)
    write_rules(model, profile, snakemake.output.words)
    sizes = read_stored_table(snakemake.input.tree_sizes, {"leaves": "int64"})
    scores = read_cross_validation(snakemake.input.cross_validation).set_index("model")
    draw_tree_sizes(sizes, scores.loc["forest"], profile, snakemake.output.sizes[0])
