# Each testbed's profile: calibrated from its measurements, estimated, or copied from a file.


rule copy_profile:
    input:
        profile=stored_profile,
    output:
        profile=PROFILE,
    log:
        f"{TESTBED_LOGS}/copy_profile.log",
    wildcard_constraints:
        testbed=any_of(set(STORED) - set(TRACED)),
    localrule: True
    conda:
        CONDA_ENV
    shell:
        "cat {input.profile:q} >{output.profile:q} 2>{log:q}"


rule trace_profile:
    input:
        stored=stored_profile,
        trace=trace_files,
    output:
        profile=PROFILE,
    log:
        f"{TESTBED_LOGS}/trace_profile.log",
    wildcard_constraints:
        testbed=any_of(set(STORED) & set(TRACED)),
    conda:
        CONDA_ENV
    params:
        settings=profile_settings,
        code=code_of("make_profile.py"),
    script:
        "../scripts/make_profile.py"


rule estimate_profile:
    input:
        estimate_files,
        trace=trace_files,
    output:
        profile=PROFILE,
    log:
        f"{TESTBED_LOGS}/estimate_profile.log",
    wildcard_constraints:
        testbed=any_of(ESTIMATED),
    localrule: True  # a Hub id needs the internet
    conda:
        CONDA_ENV
    params:
        settings=profile_settings,
        code=code_of("make_profile.py"),
    script:
        "../scripts/make_profile.py"


rule calibrate:
    input:
        COMPILED,
        measurements=measurements,
        trace=trace_files,
    output:
        profile=PROFILE,
    log:
        f"{TESTBED_LOGS}/calibrate.log",
    benchmark:
        f"{TESTBED_LOGS}/calibrate.tsv"
    wildcard_constraints:
        testbed=any_of(CALIBRATED),
    conda:
        CONDA_ENV
    params:
        settings=profile_settings,
        code=code_of("make_profile.py"),
    script:
        "../scripts/make_profile.py"


rule validate:
    input:
        COMPILED,
        profile=PROFILE,
        measurements=measurements,
    output:
        validation=VALIDATION,
    log:
        f"{TESTBED_LOGS}/validate.log",
    benchmark:
        f"{TESTBED_LOGS}/validate.tsv"
    conda:
        CONDA_ENV
    params:
        code=code_of("validate_profile.py"),
    script:
        "../scripts/validate_profile.py"
