"""The processes that fit one model together, over torch.distributed.

A team of one sends nothing.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from pyro_disco.runtime.threads import thread_map

Task = TypeVar("Task")
Result = TypeVar("Result")
Ranks: TypeAlias = "bool | distributed.ProcessGroup | None"  # a fit's ``distributed`` argument
# torchrun comes first, since one task of Slurm's may start all its ranks.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


@dataclass(frozen=True)
class Team:
    group: Any = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, group: Any) -> "Team":
        return cls(group, distributed.get_rank(group), distributed.get_world_size(group))

    @classmethod
    def asked_for(cls, choice: Ranks) -> "Team":
        """From the ``distributed`` argument of a fit on the CPU."""
        is_running = _is_group_running()
        if choice is None and is_running and distributed.get_world_size() > 1:
            raise ValueError(
                "Several ranks are running. Pass distributed=True to fit one model together, or "
                "distributed=False for this rank to fit its own."
            )
        if choice is None or choice is False:
            return cls()
        if not is_running:
            raise ValueError(
                "distributed is set, but no group runs. Call "
                'torch.distributed.init_process_group("gloo").'
            )
        if choice is not True and not isinstance(choice, distributed.ProcessGroup):
            raise TypeError(
                f"distributed is {choice!r}. Pass True, False, or a process group that this rank "
                "is in."
            )
        team = cls.of(None if choice is True else choice)
        # The backend's name may be "undefined" or a list, but its configuration names each device.
        backends = distributed.get_backend_config(team.group)
        if "cpu:" not in backends:
            raise ValueError(
                f"This process group ({backends}) cannot send CPU tensors. Pass "
                'distributed=torch.distributed.new_group(backend="gloo").'
            )
        return team

    @classmethod
    def of_running_module(cls) -> "Team":
        """The ranks of the DistributedDataParallel module that is taking a training step."""
        module = DistributedDataParallel._get_active_ddp_module()  # torch has no public way to ask
        return (
            cls.of(module.process_group)
            if module is not None and torch.is_grad_enabled()
            else cls()
        )

    @contextmanager
    def at_work(self) -> Iterator["Team"]:
        """Be the :func:`current_team` of this thread."""
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def require_same_settings(self, estimator: str, settings: object) -> None:
        if len(set(self.gather(repr(settings)))) > 1:
            raise ValueError(
                f"The ranks' fields have different settings. Build the same {estimator} on each."
            )

    def share_of(self, items: Sequence[Task]) -> list[Task]:
        """This rank's share of what all ranks hold."""
        return list(items[self.rank :: self.size])

    def gather(self, value: Result) -> list[Result]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
        """``thread_map`` of tasks that all ranks hold.

        Each works on its share, and all get every result.
        """
        tasks = list(tasks)
        shares = self.gather(thread_map(function, self.share_of(tasks)))
        return [shares[number % self.size][number // self.size] for number in range(len(tasks))]

    def sum_(self, tensors: Sequence[Tensor]) -> None:
        """Add up each tensor over the ranks, in place."""
        for tensor in tensors if self.size > 1 else ():
            distributed.all_reduce(tensor.detach(), group=self.group)

    def average_(self, tensors: Sequence[Tensor]) -> None:
        """Replace tensors on any device by their means over the ranks, in one message."""
        if self.size == 1:
            return
        flat = torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])
        self.sum_([flat])
        means = (flat / self.size).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.detach().copy_(mean.view(tensor.shape))

    def follow_first_(self, tensors: Sequence[Tensor]) -> None:
        """Give each tensor the first rank's values."""
        for tensor in tensors if self.size > 1 else ():
            first = 0 if self.group is None else distributed.get_global_rank(self.group, 0)
            distributed.broadcast(tensor.detach(), first, self.group)

    def minimize(
        self, search: Callable[[Any], Any], objective: Callable[[], float], point: Sequence[Tensor]
    ) -> None:
        """Run ``search(objective)``, which moves ``point``, on the first rank.

        The others evaluate along with it.

        If each rank searched for itself, a difference in rounding could send them down different
        branches.
        """

        def goes_on(says_first: bool) -> bool:
            flag = torch.tensor([float(says_first)], device="cpu")
            self.follow_first_([flag, *point])
            return bool(flag)

        def lead() -> float:
            goes_on(True)
            return objective()

        if self.rank == 0:
            search(lead)
        while goes_on(False):
            objective()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If one rank's input is refused in here, the others raise too, and do not wait for it."""
        try:
            yield
        except Exception as error:
            self.gather(repr(error))
            raise
        for rank, message in enumerate(self.gather("")):
            if message:
                raise ValueError(f"Rank {rank} failed: {message}")


_current: ContextVar[Team] = ContextVar("team")


def current_team() -> Team:
    """The ranks of the fit that is running; outside one, this process alone."""
    return _current.get(Team())


def local_rank() -> int:
    """This process's number on its machine or, if no launcher says, among all ranks."""
    for name in _LOCAL_RANKS:
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    return distributed.get_rank() if _is_group_running() else 0


def training_device() -> torch.device:
    """The GPU that the user has set, or else this rank's own."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    # A launcher may show each rank only its own GPU, or start more ranks than there are GPUs.
    return torch.device("cuda", chosen or local_rank() % torch.cuda.device_count())


def side_by_side(function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
    """``thread_map`` of small networks' work, for which a core each is faster than all for one.

    Ranks must send their messages in one order, and a GPU has one queue, so there they take turns.
    """
    tasks = list(tasks)
    if current_team().size > 1 or training_device().type != "cpu":
        return list(map(function, tasks))
    total = torch.get_num_threads()

    def run(task: Task) -> Result:
        torch.set_num_threads(max(total // len(tasks), 1))  # each thread has its own setting
        return function(task)

    try:
        return thread_map(run, tasks)
    finally:
        torch.set_num_threads(total)


def _is_group_running() -> bool:
    return distributed.is_available() and distributed.is_initialized()
