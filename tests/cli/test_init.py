from pathlib import Path


def test_project_has_the_pipeline_and_overwrites_nothing(loratwin):
    assert loratwin(["init", "my project"]).code == 0
    config = Path("my project/config.yaml")
    assert Path("my project/workflow/rules/sweep.smk").is_file()
    config.write_text("mine")
    assert (loratwin(["init", "my project"]).code, config.read_text()) == (2, "mine")
