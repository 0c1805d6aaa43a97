import os
import signal
import time

from workflow.project import Project


def kill_once_there_is(path, project):
    process = project.start("general")
    while not path.exists():
        assert process.is_alive(), project.output
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGKILL)
    process.join()
    project.run("--unlock")


def test_run_killed_in_the_sweep_and_in_training_equals_an_unbroken_one_in_one_shard(tmp_path):
    project = Project(tmp_path)
    project.run("general", "--config", "results=whole", "general={scenarios_per_shard: 40}")
    studies = project.results / "studies"
    for log in ("general_0.log", "general.log"):
        kill_once_there_is(project.results / "logs" / "studies" / log, project)
        assert not (studies / "general_rules.md").exists()
    assert "label_general" not in project.run("general")
    for name in ("general.csv", "general.png", "general_table.md", "general_rules.md"):
        assert (studies / name).read_bytes() == (tmp_path / "whole/studies" / name).read_bytes()
