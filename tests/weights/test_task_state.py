import io

import torch
from torch import nn

from tune_harness.weights import TaskStateTracker


class StatefulTask:
    def __init__(self, rate):
        torch.manual_seed(0)
        self.rate = rate
        self.step_count = 0
        self.features = torch.randn(8, 2)
        self.center = torch.zeros(1)
        self.frozen = nn.Linear(2, 2).requires_grad_(False)
        self.critic = nn.Linear(2, 1)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), rate)

    def step(self):
        self.step_count += 1
        outputs = self.critic(self.frozen(self.features))
        self.center.data.add_(outputs.detach().mean())
        self.optimizer.zero_grad()
        ((outputs - self.center).square().mean() * self.step_count).backward()
        self.optimizer.step()
        return outputs.detach()


def test_task_state_tracker_resumes_to_same_numbers():
    task = StatefulTask(0.1)
    tracker = TaskStateTracker(task)
    task.step()
    torch.save(tracker.state_dict(), buffer := io.BytesIO())
    state = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert state.keys() == {"step_count", "center", "critic", "optimizer"}

    resumed = StatefulTask(0.1)
    resumed_tracker = TaskStateTracker(resumed)
    resumed_tracker.load_state_dict(state)
    assert resumed_tracker.state_dict().keys() == state.keys()
    for _ in range(3):
        assert torch.equal(resumed.step(), task.step())
