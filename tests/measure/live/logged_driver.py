"""The scheduler driver of `tests/vllm`, with the step log in place of vLLM's choice of class."""

import os
import sys

sys.path[:0] = os.environ["DRIVER_PATH"].split(os.pathsep)

import driver  # noqa: E402
from loratwin_steplog import StepLog  # noqa: E402

driver.config.SchedulerConfig.get_scheduler_cls = lambda _: StepLog
driver.main(*sys.argv[1:])
