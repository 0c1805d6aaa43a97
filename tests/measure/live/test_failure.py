from pathlib import Path

from loratwin.measure.live.vllm_process import describe_failure

ENGINE = "\x1b[0;36m(EngineCore pid=71)\x1b[0;0m ERROR 01-31 12:00:00 [core.py:9] "
API = "(APIServer pid=7) "


def traceback(prefix, *message):
    lines = ["Traceback (most recent call last):", *['  File "a.py", line 1', "    f()"] * 30]
    return [prefix + line for line in (*lines, *message)]


def shown(*lines):
    heading, *rest = describe_failure(Path("server.log"), "\n".join(lines)).splitlines()
    assert "server.log" in heading
    return rest


def test_engines_exception_is_shown_and_not_the_api_servers():
    recovered = traceback("(EngineCore pid=71) WARNING 01-31 12:00:00 [x.py:1] ", "ImportError: x")
    engine = traceback(ENGINE, "ValueError: the cause", "  and its detail")
    engine.insert(9, f"{API}INFO 01-31 12:00:00 [y.py:2] Waiting for the engine")
    again = traceback("(EngineCore pid=71) ", "ValueError: the cause")
    api = traceback(API, "RuntimeError: Engine core initialization failed.")
    assert shown(*recovered, *engine, *again, *api) == ["ValueError: the cause", "  and its detail"]


def test_exception_raised_in_handling_the_first_is_shown_with_its_mend():
    lines = traceback(ENGINE, "KeyError: 'CUDA_HOME'", "")
    lines += [
        f"{ENGINE}During handling of the above exception, another exception occurred:",
        ENGINE,
    ]
    first, second, mend = shown(*lines, *traceback(ENGINE, "RuntimeError: Could not find nvcc"))
    assert (first, second) == ("KeyError: 'CUDA_HOME'", "RuntimeError: Could not find nvcc")
    assert "download-kernels" in mend


def test_log_without_an_exception_shows_its_end():
    assert shown(*["loading"] * 99, "vllm: error: no such flag")[-1] == "vllm: error: no such flag"
