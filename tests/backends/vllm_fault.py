"""For `--scheduler-cls`: breaks vLLM's engine from within when a request asks for 333 tokens."""

from vllm.v1.core.sched.scheduler import Scheduler


class Fragile(Scheduler):
    def schedule(self, *args, **options):
        if any(request.max_tokens == 333 for request in self.requests.values()):
            raise RuntimeError("the engine broke")
        return super().schedule(*args, **options)
