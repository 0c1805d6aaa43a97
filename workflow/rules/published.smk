# The paper's real runs, as measurements. Included only when `published` is set.


rule download_published:
    output:
        repository=directory(DOWNLOADED),
    log:
        f"{LOGS}/download_published.log",
    localrule: True  # compute nodes often have no internet
    conda:
        CONDA_ENV
    params:
        download=CONFIG.download.model_dump(exclude_none=True),
        code=code_of("download_published.py"),
    script:
        "../scripts/download_published.py"


rule import_published:
    input:
        source=DOWNLOADED if CONFIG.published == DOWNLOAD else CONFIG.published,
    output:
        folders=[directory(f"{IMPORTED}/{name}") for name in PUBLISHED],
    log:
        f"{LOGS}/import_published.log",
    benchmark:
        f"{LOGS}/import_published.tsv"
    conda:
        CONDA_ENV
    params:
        # Snakemake misses a change deep in a folder, and an archive replaced by an older one.
        source="" if CONFIG.published == DOWNLOAD else source_digest(Path(CONFIG.published)),
        code=code_of("import_published.py"),
    script:
        "../scripts/import_published.py"
