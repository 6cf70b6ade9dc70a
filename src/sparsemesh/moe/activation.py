"""The function between an expert's two matrices."""

import math
from dataclasses import dataclass

# kind: (the curve applied to the gate, whether the result multiplies an up half)
_KINDS = {
    "swiglu": ("silu", True),
    "geglu": ("gelu", True),
    "geglu_tanh": ("gelu_tanh", True),
    "reglu2": ("relu2", True),
    "gpt_oss": ("silu", True),
    "silu": ("silu", False),
    "gelu": ("gelu", False),
    "gelu_tanh": ("gelu_tanh", False),
    "relu2": ("relu2", False),
    "swiglu_clamp_after": ("silu", True),
    "swiglu_softcap": ("softcapped_silu", True),
}
_CAPS = (1e-30, 1e30)
"""The kernels hold a soft cap and its reciprocal in float32."""


@dataclass(frozen=True)
class Activation:
    """An expert's activation: `curve(gate) * up` for the gated kinds, `curve(up)` for the others.

    Attributes:
        kind: Gated: "swiglu", "geglu", "geglu_tanh", "reglu2", and "gpt_oss", which is SwiGLU times `up + 1`.
            "swiglu_clamp_after" clamps `silu(gate)` in the place of the gate. "swiglu_softcap" is
            `cap(gate) * sigmoid(gate) * cap(up)`, where a cap of c is `c * tanh(x / c)`.
            Ungated: "silu", "gelu", "gelu_tanh", "relu2".
        limit: Gated kinds only. First clamp the gate to at most `limit`, and up to `[-limit, limit]`.
            None means 7 for "gpt_oss" and "swiglu_clamp_after", and otherwise no clamp, as `math.inf` does.
            For "swiglu_softcap" it is the gate's cap, and None means 4.
        alpha: SiLU kinds only. The curve is `gate * sigmoid(alpha * gate)`. None means 1.702 for "gpt_oss", else 1.
        up_limit: "swiglu_softcap" only. The cap of up. None means 25.
    """

    kind: str = "swiglu"
    limit: float | None = None
    alpha: float | None = None
    up_limit: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _KINDS:
            raise ValueError(f"activation must be one of {', '.join(_KINDS)}; got {self.kind!r}")
        for name, value in (("limit", self.limit), ("alpha", self.alpha), ("up_limit", self.up_limit)):
            if value is not None and (isinstance(value, bool) or not isinstance(value, (int, float))):
                raise TypeError(f"activation {name} must be a number or None, got {type(value).__name__}")
            if value is not None and not value > 0:
                raise ValueError(f"activation {name} must be positive, got {value}")
            if value is not None and name != "alpha" and self.caps and not _CAPS[0] <= value <= _CAPS[1]:
                raise ValueError(f"activation {name} is a soft cap, and must be within {list(_CAPS)}; got {value}")
        if self.up_limit is not None and not self.caps:
            raise ValueError(f"activation up_limit needs the kind 'swiglu_softcap'; leave it out for {self.kind!r}")
        if self.limit is not None and not self.gated:
            raise ValueError(f"activation limit needs a gated kind; leave it out for {self.kind!r}")
        if self.alpha is not None and (self.curve != "silu" or self.alpha == math.inf):
            raise ValueError(
                f"activation alpha must be finite and needs a SiLU kind without soft caps; "
                f"got {self.alpha} for {self.kind!r}"
            )

    @property
    def curve(self) -> str:
        """The function applied to the gate: "silu", "gelu", "gelu_tanh", "relu2" or "softcapped_silu"."""
        return _KINDS[self.kind][0]

    @property
    def gated(self) -> bool:
        """Whether the first matrix has a gate half as well as an up half."""
        return _KINDS[self.kind][1]

    @property
    def clamp(self) -> float | None:
        """The limit in force, or None if nothing is clamped."""
        if self.limit is None:
            return 7.0 if self.kind in ("gpt_oss", "swiglu_clamp_after") else None
        return None if self.limit == math.inf or self.caps else float(self.limit)

    @property
    def clamps_after(self) -> bool:
        """Whether `clamp` bounds the curve's value, and not the gate."""
        return self.kind == "swiglu_clamp_after" and self.clamp is not None

    @property
    def caps(self) -> tuple[float, float] | None:
        """The soft caps in force on the gate and on up, if the kind has any."""
        return (float(self.limit or 4), float(self.up_limit or 25)) if self.kind == "swiglu_softcap" else None

    @property
    def slope(self) -> float:
        """The alpha in force."""
        if self.alpha is None:
            return 1.702 if self.kind == "gpt_oss" else 1.0
        return float(self.alpha)

    @property
    def shifted(self) -> bool:
        """Whether up is raised by one before it multiplies the gate."""
        return self.kind == "gpt_oss"


KINDS = tuple(_KINDS)
_DEFAULTS = {kind: Activation(kind) for kind in KINDS}


def as_activation(activation: str | Activation) -> Activation:
    """Accept an `Activation`, or the name of a kind."""
    if isinstance(activation, Activation):
        return activation
    if isinstance(activation, str):
        return _DEFAULTS[activation] if activation in _DEFAULTS else Activation(activation)
    raise TypeError(f"activation must be a name or a sparsemesh.Activation, got {type(activation).__name__}")
