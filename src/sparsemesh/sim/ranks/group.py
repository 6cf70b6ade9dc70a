"""The process group: each of torch's calls, checked as NCCL would, and posted to the group's channel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.sim.compute.meter import is_wrapper
from sparsemesh.sim.ranks.channel import Channel
from sparsemesh.sim.ranks.devices import AS_GPU
from sparsemesh.sim.ranks.movement import OPERATORS
from sparsemesh.sim.ranks.post import Post
from sparsemesh.sim.ranks.work import Work

BACKEND = "sim"

Tensors = Sequence[Tensor]


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    if is_wrapper(type(tensor)) or tensor.layout != torch.strided:
        raise TypeError(
            f"a collective takes plain, dense tensors, not this {type(tensor).__name__}; pass its local one"
        )
    return tensor


def _post(op: str, sends: Tensors, receives: Tensors, counts: Sequence[int], **options: Any) -> Post:
    sends, receives = list(map(_plain, sends)), list(map(_plain, receives))
    if len(dtypes := {tensor.dtype for tensor in sends + receives}) > 1:
        raise TypeError(f"the tensors of {op} must have one dtype, got {' and '.join(sorted(map(str, dtypes)))}")
    return Post(op, dtypes.pop(), sends, receives, tuple(counts), **options)


def _whole(*tensors: Tensor) -> list[Tensor]:
    """NCCL takes these as one run of memory."""
    for tensor in tensors:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        other = formats.get(tensor.dim(), torch.contiguous_format)
        if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=other)):
            raise ValueError("Tensors must be contiguous, as NCCL demands: pass `.contiguous()`, and copy back")
    return list(tensors)


def _reduction(options: Any) -> dict[str, Any]:
    operator: Any = options.reduceOp if options else dist.ReduceOp(dist.ReduceOp.SUM)
    if (name := operator.op.name.lower()) not in OPERATORS:
        raise ValueError(f"op must be one of ReduceOp's {', '.join(OPERATORS).upper()}; got {name.upper()}")
    return {"operator": name, "factor": operator.__getstate__()[1] if name == "premul_sum" else 1}


class Group(dist.ProcessGroup):
    """One rank's handle on a group. The methods have torch's names, old and new."""

    supports_coalescing = supports_splitting = False

    def __init__(
        self, channel: Channel, place: int, pending: dict[Post, Channel], check: Callable[[Post], None]
    ) -> None:
        super().__init__(place, len(channel.ranks))  # type: ignore[call-arg]
        self._channel, self._place, self._size, self._pending = channel, place, len(channel.ranks), pending
        self._check = check
        self._name = self._description = ""
        self._coalesced: list[Post] | None = None

    def __repr__(self) -> str:
        return f"<simulated {self._channel.name}: rank {self._place} of {self._size}>"

    # torch keeps these in a C++ group's backends, of which this has none.
    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [AS_GPU]

    def _get_backend(self, device: torch.device) -> "Group":
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        posts, self._coalesced = self._coalesced or [], None
        return Work(self._channel, posts, self._pending)

    def _start(self, *posts: Post) -> Work:
        if self._coalesced is not None:
            self._coalesced += posts
        work = Work(self._channel, list(posts), self._pending)
        for post in posts:
            self._check(post)
            self._channel.post(post, self._place)
        return work

    def _member(self, place: int) -> int:
        if not 0 <= place < self._size:
            raise ValueError(f"invalid root rank or peer: {place}; this group's are 0 to {self._size - 1}")
        return place

    def _chunks(self, op: str, tensors: Tensors, own: Tensor | None = None) -> list[int]:
        """The elements of each of a list of tensors, one for each rank."""
        if len(tensors) != self._size:
            raise ValueError(f"{op} needs a list of {self._size} tensors, one for each rank; got {len(tensors)}")
        counts = [tensor.numel() for tensor in tensors]
        if own is not None and counts[self._place] != own.numel():
            raise ValueError(
                f"{op}: this rank's tensor has {own.numel()} elements, and its list's {counts[self._place]}"
            )
        return counts

    def _equal_chunks(self, op: str, whole: int, chunk: Tensor) -> list[int]:
        if whole != self._size * chunk.numel():
            raise ValueError(f"{op} needs {self._size} chunks of {chunk.numel()} elements, and got {whole} in all")
        return [chunk.numel()] * self._size

    def _splits(self, tensor: Tensor, splits: Sequence[int] | None) -> tuple[int, ...]:
        rows = tensor.shape[0]
        splits = splits or [rows // self._size] * self._size
        if len(splits) != self._size or sum(splits) != rows or min(splits) < 0:
            raise ValueError(f"all_to_all_single needs {self._size} splits that add up to {rows} rows; got {splits}")
        width = tensor.shape[1:].numel()
        return tuple(int(split) * width for split in splits)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        each = _whole(tensors) if isinstance(tensors, Tensor) else _whole(*tensors)
        return self._start(*(_post("all_reduce", [t], [t], [t.numel()], **_reduction(opts)) for t in each))

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        root, sends = self._member(opts.rootRank), _whole(*tensors)
        receives = sends if root == self._place else []
        return self._start(_post("reduce", sends, receives, [sends[0].numel()], peer=root, **_reduction(opts)))

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        root, own = self._member(opts.rootRank), _whole(*tensors)
        sends, receives = (own, []) if root == self._place else ([], own)
        return self._start(_post("broadcast", sends, receives, [own[0].numel()], peer=root))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        counts = self._chunks("all_gather", outputs[0], inputs[0])
        return self._start(_post("all_gather", _whole(*inputs), outputs[0], counts))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        posts = (
            _post("all_gather", [own], [whole], self._equal_chunks("all_gather", whole.numel(), own))
            for whole, own in zip(_whole(*outputs), _whole(*inputs), strict=True)
        )
        return self._start(*posts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        counts = self._chunks("reduce_scatter", inputs[0], outputs[0])
        return self._start(_post("reduce_scatter", inputs[0], _whole(*outputs), counts, **_reduction(opts)))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        op = "reduce_scatter"
        posts = (
            _post(op, [whole], [own], self._equal_chunks(op, whole.numel(), own), **_reduction(opts))
            for own, whole in zip(_whole(*outputs), _whole(*inputs), strict=True)
        )
        return self._start(*posts)

    def _rooted(self, op: str, lists: Sequence[Tensors], own: Tensor, root: int) -> tuple[Tensors, list[int]]:
        """The list that only the root has, and the counts."""
        if self._member(root) == self._place:
            self._equal_chunks(op, self._size * max(self._chunks(op, lists[0], own)), own)
            return lists[0], self._equal_chunks(op, sum(tensor.numel() for tensor in lists[0]), own)
        return [], [own.numel()] * self._size

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        receives, counts = self._rooted("gather", outputs, inputs[0], opts.rootRank)
        return self._start(_post("gather", _whole(*inputs), receives, counts, peer=opts.rootRank))

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        chunks = _whole(output)[0].view(-1).tensor_split(self._size) if opts.rootRank == self._place else ()
        return self.gather([chunks], [tensor], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        sends, counts = self._rooted("scatter", inputs, outputs[0], opts.rootRank)
        return self._start(_post("scatter", sends, _whole(*outputs), counts, peer=opts.rootRank))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        sent, received = self._chunks("all_to_all", inputs), tuple(self._chunks("all_to_all", outputs))
        return self._start(_post("all_to_all", _whole(*inputs), _whole(*outputs), sent, counts_received=received))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_splits: Sequence[int], splits: Sequence[int], opts: Any = None
    ) -> Work:
        sent, received = self._splits(tensor, splits), self._splits(output, output_splits)
        return self._start(_post("all_to_all", _whole(tensor), _whole(output), sent, counts_received=received))

    def barrier(self, opts: Any = None) -> Work:
        return self._start(Post("barrier", torch.uint8, [], [], (0,)))

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._start(_post("send", _whole(*tensors), [], [tensors[0].numel()], peer=self._member(peer), tag=tag))

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._start(_post("recv", [], _whole(*tensors), [tensors[0].numel()], peer=self._member(peer), tag=tag))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._start(_post("recv", [], _whole(*tensors), [tensors[0].numel()], tag=tag))

    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
