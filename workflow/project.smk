# The installed loratwin gives the rules, and reads config.yaml over its own defaults.

from loratwin import WORKFLOW


include: WORKFLOW


# Add your own rules here, and their outputs below.
rule project:
    default_target: True
    input:
        rules.all.input,
