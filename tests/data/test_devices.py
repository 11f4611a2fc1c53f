"""How batches reach a GPU, seen in the calls that would start the copies."""

import torch
from torch.overrides import TorchFunctionMode

import purefit as pf
from purefit._internal import nested

GPU = torch.device("cuda", 0)


class Copies(TorchFunctionMode):
    """Leaves all on the CPU, and notes for each copy to a GPU whether the host would wait for it."""

    def __init__(self):
        super().__init__()
        self.waits, self._pinned = [], None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.pin_memory:
            self._pinned = args[0]
        elif func is torch.Tensor.to and args[1:] == (GPU,):
            self.waits.append(not (args[0] is self._pinned and kwargs and kwargs["non_blocking"]))
        else:
            return func(*args, **kwargs or {})
        return args[0]


class OnGpu(torch.Tensor):
    device, is_cpu = GPU, False


def test_a_batch_of_data_that_lies_on_the_gpu_costs_no_wait():
    batches = pf.data.batches(torch.arange(6).as_subclass(OnGpu), 2, shuffle=False)
    with Copies() as copies:
        assert batches[1].tolist() == [2, 3]
    assert copies.waits == [False]


def test_a_sparse_batch_is_moved_as_it_is_and_a_dense_one_without_a_wait():
    with Copies() as copies:
        sparse, dense = nested.to_device((torch.eye(3).to_sparse(), torch.eye(3).T), GPU)
    assert sparse.is_sparse and dense.is_contiguous() and copies.waits == [True, False]
