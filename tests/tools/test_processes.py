import contextlib
import sys

import psutil
import pytest

from tests.support.servers import all_gone, wait_until
from tests.support.workers import ProcessWorker

OWNER = """
import asyncio, json
from llmbus.tools.processes import ProcessPool
pool = ProcessPool({module!r}, {arguments!r}, 1, None)
asyncio.run(pool.ask(json.dumps({call}).encode(), None))
"""
PLUGIN = '{"target": "tests.tools.sample_plugins:spin", "arguments": {}}'
GRAMMAR = r'{"kind": "regex", "value": "(?i)" + r"[\w\W]" * 25_000, "seconds": 600}'


@pytest.mark.parametrize(
    ("module", "arguments", "call"),
    [
        ("llmbus.tools.child", [str(1 << 30), "600"], PLUGIN),
        ("llmbus.grammars.trial_process", ["0"], GRAMMAR),
    ],
    ids=["plugin", "grammar"],
)
def test_a_busy_child_ends_with_a_worker_that_is_killed(module, arguments, call):
    code = OWNER.format(module=module, arguments=arguments, call=call)
    with ProcessWorker(command=(sys.executable, "-c", code)) as owner:
        [child] = wait_until(psutil.Process(owner.process.pid).children)
        try:
            wait_until(lambda: child.cpu_times().user > 0.8)  # It is well past its imports.
            owner.kill()
            all_gone([child])
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
