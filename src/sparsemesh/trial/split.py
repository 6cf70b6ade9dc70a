"""How ranks are split into data, expert and context parallel."""

from typing import Any, NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from sparsemesh.hf.experts.forward import experts_of, spread_parameters
from sparsemesh.hf.parallel.api import count_experts
from sparsemesh.hf.parallel.context.models import check_context
from sparsemesh.hf.parallel.layout import make_mesh, reader_of
from sparsemesh.hf.parallel.sharding import even_cut


class Split(NamedTuple):
    """The sizes of a mesh."""

    dp: int = 1
    cp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, ranks: int, ep: int, cp: int) -> "Split":
        """The rest of the ranks are data parallel."""
        if ranks % (ep * cp):
            raise ValueError(
                f"--ep {ep} times --cp {cp} is {ep * cp}, which does not divide the {ranks} ranks; "
                f"start a multiple of {ep * cp}, or give other sizes"
            )
        return cls(ranks // (ep * cp), cp, ep)

    @property
    def ranks(self) -> int:
        """How many there are."""
        return self.dp * self.cp * self.ep

    @property
    def readers(self) -> int:
        """Among how many a batch's sequences are divided. The ranks of `cp` count as one."""
        return self.dp * self.ep

    def reader(self, rank: int) -> int:
        """Which of those a rank is."""
        return reader_of(rank, self.cp, self.ep)

    def mesh(self, device_type: str) -> DeviceMesh:
        """Of these sizes."""
        return make_mesh(device_type, *self)

    def check(self, model: Any, batch_size: int, seq_len: int) -> None:
        """Raise ValueError unless this model, which may be a skeleton, can take such batches on this split."""
        if self.ep > 1:
            self._check_experts(experts_of(model))
        if self.cp > 1:
            check_context(model)
        if seq_len < self.cp:
            raise ValueError(f"--cp {self.cp} needs a token for each rank, and --seq-len is {seq_len}; raise it")
        if batch_size % self.readers:
            raise ValueError(
                f"--batch-size {batch_size} cannot be divided among the {self.readers} ranks that read different "
                f"sequences (dp x ep); give a multiple of {self.readers}"
            )

    def _check_experts(self, modules: list[Any]) -> None:
        if (experts := count_experts(modules)) % self.ep:
            raise ValueError(f"ep {self.ep} does not divide the model's {experts} experts; give an --ep that does")
        replicas = self.dp * self.cp
        for parameter in (each for module in modules for each in spread_parameters(module).values()):
            local = [experts // self.ep, *parameter.shape[1:]]
            if even_cut(local, replicas) is None:
                raise ValueError(
                    f"ep {self.ep} leaves {replicas} ranks to shard experts of shape {local}, and that divides no "
                    "dimension; give another --ep, or another number of ranks"
                )

    def __str__(self) -> str:
        return f"dp {self.dp} x ep {self.ep} x cp {self.cp}"
