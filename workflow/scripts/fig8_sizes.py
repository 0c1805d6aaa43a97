from loratwin.core.profile import load_profile
from loratwin.core.storage.stored_tables import read_stored_table
from loratwin.paper.pipeline.intermediates import read_cross_validation
from loratwin.paper.pipeline.job import logged
from loratwin.paper.report.trees import draw_tree_sizes

with logged(snakemake.log[0]):
    sizes = read_stored_table(snakemake.input.tree_sizes, {"leaves": "int64"})
    forest = (
        read_cross_validation(snakemake.input.cross_validation).set_index("model").loc["forest"]
    )
    draw_tree_sizes(sizes, forest, load_profile(snakemake.input.profile), snakemake.output.pdf)
