# For `snakemake --sdm conda`. Conda gives Python, and loratwin.post-deploy.sh then installs
# the same pinned packages as `make`, so that both ways give the same results.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
