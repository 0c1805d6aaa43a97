from pathlib import Path


def test_project_has_a_config_but_no_rules_and_overwrites_nothing(loratwin):
    assert loratwin(["init", "my project"]).code == 0
    config = Path("my project/config.yaml")
    assert config.is_file() and not Path("my project/workflow/rules").exists()
    config.write_text("mine")
    assert (loratwin(["init", "my project"]).code, config.read_text()) == (2, "mine")
