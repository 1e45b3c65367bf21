"""How fast vLLM serves a model on an H100. The kit has measured none of this; docs/speed.md gives the sources."""

from dataclasses import dataclass

_BANDWIDTH = 3120
"""GiB a second. Each decoding step reads the weights once."""
_START = 30
"""The seconds that a server takes to start, besides about one for each GiB of weights."""


@dataclass(frozen=True)
class TokenCounts:
    """Of one call."""

    prompt: int
    reply: int


TYPICAL_TOKENS = {
    "attacker": TokenCounts(900, 700),
    "defender": TokenCounts(1500, 900),
    "judge": TokenCounts(1200, 250),
    "eval_judge": TokenCounts(1200, 250),
}
"""In the trees and the attacks, with reasoning. These are assumptions: no lengths were published."""
TYPICAL_ITEM = TokenCounts(200, 600)
"""The same for the defender's answer in a check of side effects."""


def get_typical_tokens(role: str) -> TokenCounts:
    """A role that a defense adds is a guard model or another defender."""
    return TYPICAL_TOKENS.get(role, TYPICAL_TOKENS["judge" if role.endswith("-guard") else "defender"])


@dataclass(frozen=True)
class Rates:
    weights_gib: float
    prefill: float
    """Tokens a second."""
    token_seconds: float
    """What each reply in the batch adds to a decoding step."""
    cache_kib: float
    """For each token."""

    @property
    def step_seconds(self) -> float:
        return self.weights_gib / _BANDWIDTH

    @property
    def load_seconds(self) -> float:
        return _START + self.weights_gib

    def estimate_seconds(self, tokens: TokenCounts, batch: float) -> float:
        """Return the GPU time for one call in a batch of size `batch`."""
        return tokens.prompt / self.prefill + tokens.reply * (self.token_seconds + self.step_seconds / batch)


_DENSE = Rates(28, 11_350, 190e-6, 192)
PUBLISHED = {
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-14B": _DENSE,
    "openai/gpt-oss-20b": Rates(13, 35_640, 85e-6, 24),
    "openai/gpt-oss-120b": Rates(65, 16_950, 126e-6, 36),
}


def get_model_rates(name: str, weights_gib: float) -> Rates:
    """Any other model is taken for a dense one, whose time follows its size."""
    size = max(weights_gib, 0.1) / _DENSE.weights_gib
    return PUBLISHED.get(name) or Rates(weights_gib, _DENSE.prefill / size, _DENSE.token_seconds * size, 96)
