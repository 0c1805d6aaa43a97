"""A plan from a fresh profile of the real CPU server, and that server."""

import json
import shlex
import subprocess
import sys
from contextlib import contextmanager
from statistics import geometric_mean

from loratwin import ServerConfig, Workload, load_profile, simulate
from support.real_server import micro_server, serving

ADAPTERS = [f"team {number}" for number in range(6)]


def loratwin(*words):
    finished = subprocess.run(
        [sys.executable, "-m", "loratwin", *map(str, words), "--json"], stdout=subprocess.PIPE
    )
    return json.loads(finished.stdout)


def traffic_and_target(profile):
    """The rule that sets both from the profile alone, before any request is replayed.

    Each adapter has a request running a fifth of the time. The target lies halfway, in ratio,
    between the twin's p99 TTFT with a slot for every adapter and with one slot.
    """
    count, lengths = len(ADAPTERS), profile.lengths
    lone = simulate(profile, Workload([0.01], [8], lengths), ServerConfig(count))
    rate_per_s = 0.2 / (lone.e2e.mean_ms / 1e3)
    workload = Workload([rate_per_s] * count, [8] * count, lengths, duration_s=600)
    ends = [simulate(profile, workload, ServerConfig(slots)) for slots in (count, 1)]
    return rate_per_s, round(geometric_mean(outcome.ttft.p99_ms for outcome in ends))


class RealPlan:
    def __init__(self, folder):
        self.folder = folder
        vllm, self._variables, model, weights = micro_server(folder)
        # A machine's speed drifts, so a stored profile would test the machine and not the twin.
        profiling = ["profile", "--device", "cpu", "--effort", "quick", "--ranks", "8"]
        subprocess.run([sys.executable, "-m", "loratwin", *profiling, "--out", folder], check=True)
        rate_per_s, self.target_ms = traffic_and_target(load_profile(folder / "profile.json"))
        rates, table, self._out = folder / "rates.csv", folder / "adapters.csv", folder / "plan"
        rates.write_text("adapter,rate\n" + "".join(f"{n},{rate_per_s:.4f}\n" for n in ADAPTERS))
        table.write_text("adapter,rank,path\n" + "".join(f"{n},8,{weights}\n" for n in ADAPTERS))
        self.plan = loratwin(
            *("plan", rates, "--adapters", table, "--profile", folder / "profile.json"),
            *("--out", self._out, "--ttft-p99", f"{self.target_ms}ms", "--tpot", "1s"),
            *("--slower", "0%"),  # the target is already far from both ends
        )
        # The testbed's model is only a shape, so it has no weights or tokenizer to load.
        _, _, _, *flags = shlex.split((self._out / "serve.sh").read_text().splitlines()[-1])
        self._line = [vllm, "serve", model, *flags, "--load-format", "dummy"]
        self._line.append("--skip-tokenizer-init")

    @contextmanager
    def served(self, slots):
        """Yields the address of the plan's server, started with that many slots."""
        line = [*self._line, "--max-loras", str(slots)]
        with serving(line, self._variables, self._out.with_name("log")) as url:
            yield url

    def replayed(self, url, slots, duration):
        return loratwin("replay", self._out, "--url", url, "--slots", slots, "--duration", duration)
