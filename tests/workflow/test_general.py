import os
import signal
import time

from workflow.checkout import Checkout


def kill_once_there_is(path, checkout):
    with checkout.start("general") as process:
        while not path.exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    checkout.run("--unlock")


def test_run_killed_in_the_sweep_and_in_training_equals_an_unbroken_one_in_one_shard(tmp_path):
    checkout = Checkout(tmp_path)
    checkout.run("general", "--config", "results=whole", "general={scenarios_per_shard: 40}")
    studies = checkout.results / "studies"
    for log in ("general_0.log", "general.log"):
        kill_once_there_is(checkout.results / "logs" / "studies" / log, checkout)
        assert not (studies / "general_rules.md").exists()
    assert "label_general" not in checkout.run("general")
    for name in ("general.csv", "general.png", "general_table.md", "general_rules.md"):
        assert (studies / name).read_bytes() == (tmp_path / "whole/studies" / name).read_bytes()
