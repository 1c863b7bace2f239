"""A clock that only training steps and evaluations advance."""

from ann.training import api, loop, time_limit
from ann.training.evaluator import Evaluator
from ann.training.step_runner import StepRunner


class FakeClock:
    """Replaces the module `time` in training, and records the first member's learning rates."""

    def __init__(self, patch, step_seconds=0.01, evaluation_seconds=0.0, compile_seconds=0.0):
        self.now, self.step_seconds, self.learning_rates = 0.0, step_seconds, []
        run_steps, evaluate_splits = StepRunner.run, Evaluator.evaluate_splits

        def run_timed_steps(runner, scan, feeds, *arguments):
            self.now += 0 if self.learning_rates else compile_seconds
            self.now += self.step_seconds * len(feeds[0].learning_rate)
            self.learning_rates += feeds[0].learning_rate.tolist()
            return run_steps(runner, scan, feeds, *arguments)

        def evaluate_timed_splits(*arguments):
            self.now += evaluation_seconds
            return evaluate_splits(*arguments)

        patch.setattr(StepRunner, "run", run_timed_steps)
        patch.setattr(Evaluator, "evaluate_splits", evaluate_timed_splits)
        patch.setattr(loop, "FIRST_CALL_FLOPS", 1)  # one step, as for a large network
        for module in (api, loop, time_limit):
            patch.setattr(module, "time", self)

    def perf_counter(self):
        return self.now
