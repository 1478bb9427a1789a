"""The classes that the pickles in tests/fixtures name. They cannot move or be renamed."""

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn


class Processor:
    _attention_backend = None

    def __call__(self, *tensors):
        return dispatch_attention_fn(*tensors, backend=self._attention_backend)


class SilentProcessor:
    """Like Cosmos', it uses the dispatcher without passing a backend."""

    def __call__(self, *tensors):
        return dispatch_attention_fn(*tensors)


class Dispatching(torch.nn.Module):
    def __init__(self, processor):
        super().__init__()
        self.processor = processor

    def forward(self, *tensors):
        return self.processor(*tensors)


class Direct(torch.nn.Module):
    """Calls torch's SDPA function itself."""

    def forward(self, *tensors):
        heads_first = [tensor.transpose(1, 2) for tensor in tensors]
        return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)


class Scheduler:
    def set_timesteps(self, count):
        self.timesteps = torch.arange(count)

    def step(self):
        pass


class Pipeline:
    def __init__(self):
        self.transformer, self.scheduler = Dispatching(Processor()), Scheduler()

    @property
    def components(self):
        return {"transformer": self.transformer, "scheduler": self.scheduler}
