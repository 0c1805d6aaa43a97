from loratwin.core.estimate import estimate_profile
from loratwin.core.estimate.budget import require_start
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    profile = estimate_profile(**snakemake.params.settings)
    require_start(profile)
    profile.model_copy(update={"name": snakemake.wildcards.testbed}).save(snakemake.output.profile)
